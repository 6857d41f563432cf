"""Turns a conversation into a prompt, and a model's output back into a reply.

This package works on text alone, and knows nothing of models or processes.
"""
