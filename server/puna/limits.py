"""Limits that hold in every API. Each is far above what agents and frontends send."""

from puna.errors import BadRequestError

LARGEST_HEAD = 2**20  # This covers the path and the headers, as in Ollama.
LARGEST_BODY = 64 * 2**20
# Once the bodies in memory add up to this, only those of a usual size are accepted.
ALL_BODIES = 512 * 2**20
LARGEST_USUAL_BODY = 2**20
DEEPEST_NESTING = 100
# Two or three bytes of JSON can take a hundred in memory, so a body's size is not limit enough.
MOST_VALUES = 2**22
MOST_CONTAINERS = 2**19

MOST_MESSAGES = 100_000
MOST_TOOLS = 4096
MOST_FILES = 4096  # in one /api/create
MOST_OPTIONS = 1024
MOST_BIASES = 2**19  # twice the largest vocabularies
MOST_STOPS = 256
LONGEST_STOP = 1024
MOST_BREAKERS = 64  # Each DRY sequence breaker costs a pass over the vocabulary.
MOST_TOP_LOGPROBS = 20
LONGEST_GRAMMAR = 2**20  # in characters, summed over all its parts
MOST_OPTIONAL_PROPERTIES = 2048  # of one object in a schema that is enforced
COMPILING_SECONDS = 60  # to compile one grammar


def over_limit(count: int, limit: int) -> str:
    """The end of an error message that begins with the name of a list or an object."""
    return f"it has {count} items, which is over the limit of {limit}"


def check_grammar_length(field: str, length: int) -> None:
    if length > LONGEST_GRAMMAR:
        raise BadRequestError(f"{field}: it is over the limit of {LONGEST_GRAMMAR} characters")
