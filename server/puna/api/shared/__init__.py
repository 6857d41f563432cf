"""What Ollama's, OpenAI's and Anthropic's APIs read and write alike."""
