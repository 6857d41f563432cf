"""Turns a safetensors checkpoint, on the Hub or in a folder, into one GGUF."""
