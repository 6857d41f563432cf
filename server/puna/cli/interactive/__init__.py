"""The chat that `puna run` opens on a terminal."""
