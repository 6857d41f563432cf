"""Which models are loaded, and where: the queue's limit, keep_alive, eviction and memory."""
