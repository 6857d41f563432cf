"""What the front asks of an embedding model or a reranker, and what it hears back."""

from dataclasses import dataclass

from puna.messages.generate import Adapter


@dataclass(frozen=True, slots=True)
class Matrix:
    """Where one lies in the model's file."""

    offset: int
    rows: int
    size: int
    kind: int


@dataclass(frozen=True, slots=True)
class EmbeddingSetup:
    pooling: int  # as a GGUF numbers them
    rerank_template: str = ""
    segments: tuple[Matrix, Matrix] | None = None  # the embeddings of tokens and of segments


@dataclass(frozen=True, slots=True)
class Embed:
    """Answered with `Vectors` until each input has its own, and last with `Embedded`."""

    inputs: list[str] | list[list[int]]
    query: str | None  # for a reranker, whose inputs are documents and whose vectors are scores
    most_tokens: int
    truncate: bool
    input_name: str  # as the client knows an input, with {} for its index
    normalise: bool = False
    dimensions: int | None = None
    threads: int | None = None
    adapters: tuple[Adapter, ...] = ()


@dataclass(frozen=True, slots=True)
class Vectors:
    by_index: list[tuple[int, bytes]]  # of little-endian float32


@dataclass(frozen=True, slots=True)
class Embedded:
    tokens: int
    cut: list[int]  # the indices of the inputs that lost their ends
