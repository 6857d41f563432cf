"""Small helpers that know nothing about inference."""
