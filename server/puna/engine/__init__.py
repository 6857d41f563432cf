"""Continuous batching: the scheduler plans each step, and the engine runs it on llama.cpp."""
