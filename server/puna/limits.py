"""Limits that hold in every API. Each is far above what agents and frontends send."""

from puna.errors import BadRequestError

MAX_HEAD_BYTES = 2**20  # This covers the path and the headers, as in Ollama.
MAX_BODY_BYTES = 64 * 2**20
# Once the bodies in memory add up to this, only those of a usual size are accepted.
MAX_TOTAL_BODY_BYTES = 512 * 2**20
MAX_USUAL_BODY_BYTES = 2**20
MAX_NESTING = 100
# Two or three bytes of JSON can take a hundred in memory, so a body's size is not limit enough.
MAX_VALUES = 2**22
MAX_CONTAINERS = 2**19

MAX_MESSAGES = 100_000
MAX_TOOLS = 4096
MAX_FILES = 4096  # One /api/create may name this many files.
MAX_OPTIONS = 1024
MAX_BIASES = 2**19  # This is twice the size of the largest vocabularies.
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_BREAKERS = 64  # Each DRY sequence breaker costs a pass over the vocabulary.
MAX_TOP_LOGPROBS = 20
MAX_GRAMMAR_LENGTH = 2**20  # This counts the characters of all of a grammar's parts.
MAX_OPTIONAL_PROPERTIES = 2048  # This limits each object in a schema that is enforced.
COMPILING_SECONDS = 60  # One grammar may take this long to compile.


def over_limit(count: int, limit: int) -> str:
    """The end of an error message that begins with the name of a list or an object."""
    return f"it has {count} items, which is over the limit of {limit}"


def check_grammar_length(field: str, length: int) -> None:
    if length > MAX_GRAMMAR_LENGTH:
        raise BadRequestError(f"{field}: it is over the limit of {MAX_GRAMMAR_LENGTH} characters")
