"""Ollama publishes some families in GGUFs of its own layout, which llama.cpp cannot load."""
