"""`puna launch`: starts a coding agent on one of the server's models."""
