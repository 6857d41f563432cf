"""The Modelfile format, as text. Nothing here opens a file or looks at a model."""
