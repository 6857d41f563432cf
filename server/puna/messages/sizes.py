"""Devices and sizes in bytes, as a worker measures them and the pool plans with them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

MIB, GIB = 2**20, 2**30

# A split names GPUs, each with its count of layers. They take a model's last layers, in this order.
Split = tuple[tuple[str, int], ...]


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    description: str = ""
    shares_ram: bool = False
    free: int = 0  # This and `total` are 0 until they are measured.
    total: int = 0


class Experts(NamedTuple):
    """One matrix of all a layer's experts, with its bias. It can lie apart from its layer."""

    layer: int
    kind: str  # An example is "ffn_up_exps".
    size: int


@dataclass(frozen=True, slots=True)
class Layout:
    """Where a model's weights go."""

    split: Split = ()
    ram_experts: tuple[Experts, ...] = ()  # These are in RAM, wherever their layers are.
    projector_gpu: str | None = None
    is_paged: bool = False  # RAM cannot hold those experts, so they are read as they are needed.

    @property
    def gpus(self) -> list[str]:
        return [name for name, _ in self.split]

    @property
    def gpu_layers(self) -> int:
        return sum(count for _, count in self.split)

    @property
    def ram_expert_bytes(self) -> int:
        return sum(each.size for each in self.ram_experts)

    @property
    def paged_bytes(self) -> int:
        return self.ram_expert_bytes if self.is_paged else 0

    def is_all_on_gpus(self, layers: int) -> bool:
        return bool(self.split) and self.gpu_layers >= layers and not self.ram_experts


@dataclass(frozen=True, slots=True)
class Growth:
    """The memory that depends on the number of cells in the KV cache."""

    per_cell: int = 0
    per_window_cell: int = 0  # Layers with a sliding window stop growing at the window's cells.

    def at(self, cells: int, window_cells: int) -> int:
        return self.per_cell * cells + self.per_window_cell * min(cells, window_cells)


@dataclass(frozen=True, slots=True)
class LayerSize:
    weights: int  # This leaves out its experts.
    cache: Growth = Growth()
    state: int = 0  # A recurrent layer has this much for all slots.
    experts: tuple[Experts, ...] = ()

    @property
    def all_weights(self) -> int:
        return self.weights + sum(each.size for each in self.experts)


@dataclass(frozen=True, slots=True)
class Workspace:
    """The compute buffers for one batch size. They grow with the cache, as masks span its cells."""

    batch_size: int
    device: int  # Each GPU that has layers needs this, or RAM does if there is no such GPU.
    host: int = 0  # This much RAM is needed as well, if any layer is on a GPU.
    device_per_cell: int = 0
    host_per_cell: int = 0
    window_cells: int = 0  # A sliding window's cache has room for each slot's window and a batch.

    def on_device(self, cells: int) -> int:
        return self.device + self.device_per_cell * cells

    def on_host(self, cells: int) -> int:
        return self.host + self.host_per_cell * cells


@dataclass(frozen=True, slots=True)
class MemoryNeeds:
    """What a model would take, before it is loaded."""

    layers: tuple[LayerSize, ...]  # The output layer is the last.
    input_weights: int  # These always stay in RAM.
    cells: int  # The first KV cache has this many.
    whole: Workspace  # This applies with all weights on one device.
    pipelined: Workspace | None = None  # This applies with all weights on several GPUs.
    # With weights in RAM, a GPU needs room to copy them. There is one of these for each batch size.
    partial: tuple[Workspace, ...] = ()
    tied_weights: int = 0  # The output layer shares these with the input, if it is in RAM.
    projector: int = 0
    active_experts: float = 1  # One token uses this share of the experts.

    def with_batch_size(self, batch_size: int) -> "MemoryNeeds":
        """A loaded model keeps its batch size, wherever its weights go later."""
        partial = tuple(each for each in self.partial if each.batch_size == batch_size)
        return replace(self, partial=partial)


@dataclass(frozen=True, slots=True)
class GpuShare:
    """What a loaded model has on one GPU."""

    name: str
    size: int
    growth: Growth
    shares_ram: bool = False
    movable: int = 0  # This part is freed when the model's weights are placed again.


@dataclass(frozen=True, slots=True)
class Footprint:
    """What a loaded model takes, as llama.cpp reports it."""

    cells: int = 0
    total_bytes: int = 0
    mapped_bytes: int = 0  # Mapped weights lie in the file cache, so they look free but are not.
    ram_growth: Growth = Growth()
    gpus: tuple[GpuShare, ...] = ()
    window_cells: int = 0
    layers: int = 0
    layout: Layout = Layout()
    can_move: bool = False
    has_moved: bool = False
    movable_ram: int = 0

    @property
    def gpu_bytes(self) -> int:
        return min(self.total_bytes, sum(share.size for share in self.gpus))

    def size_on(self, gpu: str) -> int:
        return sum(share.size for share in self.gpus if share.name == gpu)

    def growth_to(self, cells: int, growth: Growth) -> int:
        return growth.at(cells, self.window_cells) - growth.at(self.cells, self.window_cells)


def readable(size: int) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / MIB:.1f} MiB"
