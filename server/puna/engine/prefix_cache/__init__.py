"""Prompts outside the KV cache: snapshots in RAM and on disk, and their way out and back in."""
