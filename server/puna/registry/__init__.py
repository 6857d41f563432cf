"""Moves blobs and manifests between the store and a registry, or the Hugging Face Hub."""
