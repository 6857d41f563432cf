"""What an embedding model or a reranker reads, and in which batches."""
