"""What the front asks of a worker whatever its job: to load, to tokenise, and to manage memory."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from puna.messages.base import Call, RunnerSetup
from puna.messages.conversation import PromptText, SpecialTokens
from puna.messages.generate import Adapter, GenerateSetup, KvDemand, SlotState, TokenCounts
from puna.messages.sizes import Experts, Footprint, Gpu, Layout, MemoryNeeds

# llama.cpp has a graph for these architectures' MTP heads, and may abort if asked for another's.
ARCHITECTURES_WITH_HEADS = frozenset(
    {"qwen35", "qwen35moe", "qwen3next", "gemma4-assistant", "nemotron_h_moe", "bailingmoe3"}
    | {"deepseek2", "deepseek32", "glm4moe", "glm-dsa", "cohere2moe", "hy_v3", "mellum", "mimo2"}
    | {"step35", "xing4_0"}
)


@dataclass(frozen=True, slots=True)
class ProjectorFile:
    path: Path
    identity: str  # Together with the weights' identity, it changes whenever the contents do.
    size: int


@dataclass(frozen=True, slots=True)
class DraftFile:
    """A smaller model that guesses a model's next tokens, or the model's MTP heads."""

    path: Path
    identity: str  # It changes whenever the contents do.
    is_heads: bool = False


@dataclass(frozen=True, slots=True)
class Weights:
    """Which model a worker holds. Names that agree on this share the worker."""

    path: Path
    identity: str  # It changes whenever the contents do.
    overrides: tuple[tuple[str, float | str], ...] = ()  # These replace the file's metadata.
    projector: ProjectorFile | None = None
    is_embedding_apart: bool = False  # A model that generates needs a second worker to embed.
    draft: DraftFile | None = None
    has_heads: bool = False  # Its own file has MTP heads, which are used if there is no `draft`.

    @property
    def projector_memory(self) -> int:
        """Estimate it with its work space, which llama.cpp reports only after a real load."""
        return 2 * self.projector.size if self.projector else 0

    @property
    def without_rope_overrides(self) -> "Weights":
        kept = tuple(override for override in self.overrides if ".rope." not in override[0])
        return replace(self, overrides=kept)


@dataclass(frozen=True, slots=True)
class CacheSetup:
    home: Path
    ram_bytes: int
    disk_bytes: int
    expiry: float = math.inf  # An unpinned prompt is removed after this many seconds unused.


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
    layout: Layout = field(default_factory=Layout)
    outputs: int = 0  # This many positions of a batch give logits, if more than replies need.
    runner: RunnerSetup = field(default_factory=GenerateSetup)
    # Without this, no memory goes to a draft model, to MTP heads or to earlier recurrent states.
    speculates: bool = True


@dataclass(frozen=True, slots=True)
class ListDevices(Call["Devices"]):
    """The first request to a worker. It opens no context on a GPU."""

    verbose: bool
    library: str = ""  # OLLAMA_LLM_LIBRARY
    vulkan: bool | None = None  # OLLAMA_VULKAN


@dataclass(frozen=True, slots=True)
class Devices:
    gpus: tuple[Gpu, ...]
    fault: str = ""  # why a GPU backend did not start
    unused: tuple[str, ...] = ()  # why each that has no driver or no GPU is not used
    cpu_variant: str = ""
    kernels: str | None = None


@dataclass(frozen=True, slots=True)
class MeasureGpus(Call[list[Gpu]]):
    """Measure the memory of these GPUs now. It may come before a `Load`, or after."""

    names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Loaded:
    special: SpecialTokens
    added_bos: int | None  # This token is put before every prompt.
    footprint: Footprint
    warnings: tuple[str, ...] = ()
    needs_checkpoints: bool = False  # It has a sliding window or a recurrent state.


@dataclass(frozen=True, slots=True)
class Load(Call[Loaded | KvDemand | Footprint | TokenCounts]):
    """Its first answer is `Loaded`. It then stays open for what the worker tells the pool.

    That is each `KvDemand`, each new `Footprint`, and the `TokenCounts` of cancelled requests.
    """

    name: str
    weights: Weights


@dataclass(frozen=True, slots=True)
class LoadVocabulary(Load):
    """Read only the vocabulary, which is enough to tokenise."""


@dataclass(frozen=True, slots=True)
class LoadModel(Load):
    engine: EngineSetup


@dataclass(frozen=True, slots=True)
class DryLoad(Call[MemoryNeeds]):
    """Measure what a load would take, without reading weights. It must come before a `Load`."""

    load: LoadModel
    gpus: tuple[str, ...] = ()
    experts: tuple[Experts, ...] = ()


@dataclass(frozen=True, slots=True)
class KvGrant:
    """The pool's reply to a `KvDemand`: how many cells the cache may have."""

    cells: int
    layout: Layout | None = None  # The weights must first move to this, to make room.


@dataclass(frozen=True, slots=True)
class LimitSnapshots:
    """Snapshots may take this much more RAM than they have, within their `CacheSetup`."""

    headroom: int


@dataclass(frozen=True, slots=True)
class EncodePrompt(Call[list[int]]):
    prompt: PromptText
    context: list[int]


@dataclass(frozen=True, slots=True)
class EncodePieces(Call[list[list[int]]]):
    """Tokenise the texts that lie between the images of a prompt."""

    pieces: list[PromptText]
    context: list[int]


class Tokenized(NamedTuple):
    tokens: list[int]
    pieces: list[bytes]


@dataclass(frozen=True, slots=True)
class Tokenize(Call[Tokenized]):
    text: str
    add_special: bool
    parse_special: bool
    with_pieces: bool


@dataclass(frozen=True, slots=True)
class Detokenize(Call[str]):
    tokens: list[int]


class ListSlots(Call[list[SlotState]]):
    """List what each slot is doing."""


class CountCells(Call[int]):
    """Count the cells of the KV cache that are in use."""


@dataclass(frozen=True, slots=True)
class Keep(Call[bool]):
    """Save a warmed prompt, and pin it if asked. The answer is whether it is on the disk yet."""

    prompt: list[int]
    adapters: tuple[Adapter, ...]
    pin: str  # This labels the pin's marker on the disk. It is empty for no pin.


@dataclass(frozen=True, slots=True)
class ClearCache(Call[None]):
    for_good: bool = False  # The worker saves nothing to disk from now on, even as it retires.


class Ping(Call[None]):
    """The loop answers this between two steps, which shows that it has not hung.

    It is answered at once during the load, or if a batch has advanced since the last ping.
    """


class Retire:
    """Save what the slots hold, and exit."""
