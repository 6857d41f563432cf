"""Puna, a model server. Its interfaces are HTTP and the `puna` command; no module is public."""
