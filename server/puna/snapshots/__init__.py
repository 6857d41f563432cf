"""Saved KV cache, as files. Workers write and read them; the front lists and clears them."""
