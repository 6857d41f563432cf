"""The prefix cache beyond the KV slots: it saves sequences to RAM and disk, and restores them."""
