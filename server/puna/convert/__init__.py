"""The processes that make GGUFs: from safetensors, from other GGUFs, or from Ollama's layouts."""
