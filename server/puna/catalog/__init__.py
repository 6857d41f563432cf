"""From a name to all that is known of a model without loading it."""
