"""Binds a reply to a grammar, through llguidance."""


class UnenforceableError(Exception):
    """Its message begins with the schema's keyword."""
