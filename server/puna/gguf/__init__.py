"""GGUF files as the front reads them, without llama.cpp or numpy."""
