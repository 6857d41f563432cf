"""The Modelfile format, as text. Nothing here opens a file or looks at a model."""

from puna.store.modelfile.contents import Modelfile
from puna.store.modelfile.reader import parse_modelfile
from puna.store.modelfile.writer import format_parameters, write_modelfile

__all__ = ["Modelfile", "format_parameters", "parse_modelfile", "write_modelfile"]
