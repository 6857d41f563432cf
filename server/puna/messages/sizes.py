"""Devices and sizes, as a worker measures them and the pool reckons with them. Sizes are bytes."""

from dataclasses import dataclass

MIB, GIB = 2**20, 2**30

# GPUs by name, each with its count of layers. They take a model's last layers, in this order.
Split = tuple[tuple[str, int], ...]


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    description: str = ""
    shares_ram: bool = False
    free: int = 0  # this and `total` are 0 until they are measured
    total: int = 0


@dataclass(frozen=True, slots=True)
class LayerSize:
    fixed: int  # its weights and its recurrent state
    per_cell: int = 0  # of the KV cache


@dataclass(frozen=True, slots=True)
class MemoryNeeds:
    """What a model would take, before it is loaded."""

    layers: tuple[LayerSize, ...]  # the output layer is the last
    input_weights: int  # which always stay in RAM
    largest_tensor: int
    cells: int  # of the first KV cache
    compute: int  # with that cache, on each device that has layers
    host_compute: int = 0  # in RAM as well, if any of those is a GPU
    tied_weights: int = 0  # of the output layer, which in RAM are the input's own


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
    mapped_bytes: int = 0  # weights that are read from the file cache, so look free but are not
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
