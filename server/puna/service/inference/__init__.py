"""From a request to a worker's answer: generate, embed and count tokens."""
