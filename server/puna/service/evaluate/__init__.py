"""The jobs that examine a model: its checks, and its perplexity."""
