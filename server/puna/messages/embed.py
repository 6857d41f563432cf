"""What the front asks of an embedding model or a reranker, and what it hears back."""

from dataclasses import dataclass

from puna.messages.base import Inference, RunnerSetup
from puna.messages.generate import Adapter


@dataclass(frozen=True, slots=True)
class Matrix:
    """Where a matrix lies in the model's file."""

    offset: int
    rows: int
    size: int
    kind: int


@dataclass(frozen=True, slots=True)
class EmbeddingSetup(RunnerSetup):
    pooling: int  # This is the number that GGUF gives the pooling type.
    rerank_template: str = ""
    segments: tuple[Matrix, Matrix] | None = None  # These embed the tokens and the segments.


@dataclass(frozen=True, slots=True)
class Vectors:
    by_index: list[tuple[int, bytes]]  # Each vector is little-endian float32.


@dataclass(frozen=True, slots=True)
class Embedded:
    tokens: int
    cut: list[int]  # These are the indices of the inputs that were truncated.


@dataclass(frozen=True, slots=True)
class Embed(Inference[Vectors | Embedded]):
    """`Vectors` come until each input has its own, and `Embedded` comes last."""

    inputs: list[str] | list[list[int]]
    query: str | None  # With a query, the inputs are documents, and the vectors are their scores.
    max_tokens: int
    truncate: bool
    input_name: str  # Errors name an input by this, with its index in place of {}.
    normalise: bool = False
    dimensions: int | None = None
    threads: int | None = None
    adapters: tuple[Adapter, ...] = ()
    document_limit: int | None = None  # Only this many tokens of each document are ranked.
