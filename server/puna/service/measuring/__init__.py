"""Jobs that score a text with a model, for minutes or hours: perplexity, and the long check."""
