"""What the front asks of a model's worker, besides a `Generation`, and what it hears back."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from puna.messages.conversation import PromptText, SpecialTokens
from puna.messages.embed import EmbeddingSetup
from puna.messages.generate import Adapter
from puna.messages.sizes import Footprint, Gpu, Split


@dataclass(frozen=True, slots=True)
class ProjectorFile:
    path: Path
    identity: str  # with that of the weights, differs whenever the contents do
    size: int

    @property
    def likely_memory(self) -> int:
        """With its work space, which llama.cpp tells only after a real load."""
        return 2 * self.size


@dataclass(frozen=True, slots=True)
class Weights:
    """Which model a worker holds. Names that agree on this share the worker."""

    path: Path
    identity: str  # differs whenever the contents do
    overrides: tuple[tuple[str, float | str], ...] = ()  # of the file's metadata
    projector: ProjectorFile | None = None
    is_embedding_apart: bool = False  # a model that generates embeds in a second worker

    @property
    def without_rope_overrides(self) -> "Weights":
        """Without what the RoPE options changed."""
        kept = tuple(override for override in self.overrides if ".rope." not in override[0])
        return replace(self, overrides=kept)


@dataclass(frozen=True, slots=True)
class CacheSetup:
    home: Path
    ram_bytes: int
    disk_bytes: int
    expiry: float = math.inf  # seconds without use, after which an unpinned prompt goes


@dataclass(frozen=True, slots=True)
class EngineSetup:
    slots: int
    cells: int
    batch_size: int
    threads: int
    flash_attention: bool | None
    cache_type: str
    use_mmap: bool | None
    cache: CacheSetup
    split: Split = ()
    outputs: int = 0  # positions of a batch that give logits, if more than replies need
    embedding: EmbeddingSetup | None = None  # for a worker that embeds or ranks


@dataclass(frozen=True, slots=True)
class ListDevices:
    """The first request. Answered with `Devices`, and opens no context on a GPU."""

    verbose: bool


@dataclass(frozen=True, slots=True)
class Devices:
    gpus: tuple[Gpu, ...]
    fault: str = ""  # why a GPU backend did not start


@dataclass(frozen=True, slots=True)
class MeasureGpus:
    """Answered with these GPUs and their memory as of now. Before a `Load`, or after."""

    names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class DryLoad:
    """Answered with `MemoryNeeds`. Only before a `Load`."""

    weights: Weights
    engine: EngineSetup


@dataclass(frozen=True, slots=True)
class Load:
    """It stays open: `Loaded`, then each `KvDemand`, and the `Footprint` that follows from it."""

    name: str
    weights: Weights
    engine: EngineSetup | None  # None for the vocabulary alone


@dataclass(frozen=True, slots=True)
class Loaded:
    special: SpecialTokens
    added_bos: int | None  # the token that is put before every prompt
    footprint: Footprint
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class KvGrant:
    """The answer to a `KvDemand`: how many cells the cache may have."""

    cells: int


@dataclass(frozen=True, slots=True)
class LimitSnapshots:
    """Snapshots may take this much more RAM than they have, within their `CacheSetup`."""

    headroom: int


@dataclass(frozen=True, slots=True)
class EncodePrompt:
    prompt: PromptText
    context: list[int]


@dataclass(frozen=True, slots=True)
class EncodePieces:
    """The texts of a prompt, between its images. Answered with the tokens of each."""

    pieces: list[PromptText]
    context: list[int]


@dataclass(frozen=True, slots=True)
class LayOutImages:
    """Answered with an `ImageLayout` for each file."""

    files: list[bytes]


@dataclass(frozen=True, slots=True)
class Tokenize:
    """Answered with the tokens, and their pieces if asked."""

    text: str
    add_special: bool
    parse_special: bool
    with_pieces: bool


@dataclass(frozen=True, slots=True)
class Detokenize:
    tokens: list[int]


@dataclass(frozen=True, slots=True)
class ListSlots:
    pass


@dataclass(frozen=True, slots=True)
class CountCells:
    """Answered with the cells of the KV cache that are in use."""


@dataclass(frozen=True, slots=True)
class Keep:
    """About a lasting prompt. Answered with whether it has reached the disk yet."""

    prompt: list[int]
    adapters: tuple[Adapter, ...]
    pin: str  # the label of its marker on the shelf, or empty for none


@dataclass(frozen=True, slots=True)
class ClearCache:
    for_good: bool = False  # it saves nothing to disk from now on, not even when it retires


@dataclass(frozen=True, slots=True)
class Ping:
    """Answered by the loop that computes, between two steps.

    It is answered at once if there is no such loop, or a batch has advanced since the last ping.
    """


@dataclass(frozen=True, slots=True)
class Retire:
    """Save what the slots hold, and exit."""
