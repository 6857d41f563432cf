"""Devices and sizes in bytes, as a worker measures them and the pool plans with them."""

from dataclasses import dataclass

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


@dataclass(frozen=True, slots=True)
class LayerSize:
    fixed: int  # This counts the layer's weights and its recurrent state.
    per_cell: int = 0  # Each cell of the KV cache adds this much.


@dataclass(frozen=True, slots=True)
class MemoryNeeds:
    """What a model would take, before it is loaded."""

    layers: tuple[LayerSize, ...]  # The output layer is the last.
    input_weights: int  # These always stay in RAM.
    largest_tensor: int
    cells: int  # The first KV cache has this many.
    compute: int  # Each device that has layers needs this work space, with the first cache.
    host_compute: int = 0  # This much RAM is needed as well, if any layer is on a GPU.
    tied_weights: int = 0  # The output layer shares these with the input, if it is in RAM.


@dataclass(frozen=True, slots=True)
class GpuShare:
    """What a loaded model has on one GPU."""

    name: str
    size: int
    growth_per_cell: int
    shares_ram: bool = False


@dataclass(frozen=True, slots=True)
class Footprint:
    """What a loaded model takes, as llama.cpp reports it."""

    cells: int = 0
    total_bytes: int = 0
    mapped_bytes: int = 0  # Mapped weights lie in the file cache, so they look free but are not.
    ram_growth_per_cell: int = 0
    gpus: tuple[GpuShare, ...] = ()

    @property
    def gpu_bytes(self) -> int:
        return min(self.total_bytes, sum(share.size for share in self.gpus))

    def size_on(self, gpu: str) -> int:
        return sum(share.size for share in self.gpus if share.name == gpu)


def count_layers(split: Split) -> int:
    return sum(count for _, count in split)


def readable(size: int) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / MIB:.1f} MiB"
