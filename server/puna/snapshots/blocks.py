"""The unit in which prompts are saved, its file, and the order in which blocks are evicted.

A sequence is cut into blocks of `BLOCK_TOKENS`, each named after its tokens, its owner and the
block before it. So a shared prefix is stored once, and a growing chat writes only what is new.

A file is the magic, a checksum of the rest, `_FIELDS`, the model's name, the tokens, and the two
parts of its `BlockData`. Numbers are little-endian.
"""

import hashlib
import heapq
import math
import os
import struct
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, Protocol, TypeVar

import xxhash

BLOCK_TOKENS = 256
TOKEN_BYTES = 4
NEVER_REPLACED = 2**32 - 1  # As a `message_end`, this means that no later turn replaces the block.
ANY_TOKEN = 2**32 - 1
PUBLIC = "0" * 32  # The owner of warmed text, which every client may reuse.

_MAGIC = b"PUNAKV2\n"
_CHECKSUM_BYTES = 16
_FIELDS = struct.Struct(f"<16s16s{BLOCK_TOKENS // 8}sIIIfQQHH")
_MAX_MODEL_NAME = 1024

# Eviction goes on to this share of the limit, so that it does not run again for the next block.
LOW_WATER = 0.95


class DamagedError(Exception):
    pass


class BlockData(NamedTuple):
    cells: bytearray
    state: bytearray  # Only a checkpoint has this: the sliding window or recurrent state.


@dataclass(frozen=True, slots=True)
class Block:
    name: str
    parent: str  # This names the block before it, or the model's key for a first block.
    start: int
    tokens: bytes
    # Its prompt's last message ends here. A chat that grows past that replaces the block.
    message_end: int
    seconds: float  # Computing it again would take this long.
    cells_size: int
    state_size: int
    model: str
    owner: str = PUBLIC
    prompt_ends: tuple[int, ...] = ()  # A stored prompt ends at each of these positions.
    next_token: int = ANY_TOKEN  # A checkpoint serves only the prompts that go on with this.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens) // TOKEN_BYTES

    @property
    def is_checkpoint(self) -> bool:
        return self.state_size > 0

    @property
    def size(self) -> int:
        """The size of its file, in bytes."""
        head = len(_MAGIC) + _CHECKSUM_BYTES + _FIELDS.size + len(self.model.encode())
        return head + len(self.tokens) + self.cells_size + self.state_size


def pack(tokens: list[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def block_name(
    parent: str,
    start: int,
    tokens: bytes,
    is_checkpoint: bool,
    owner: str,
    next_token: int = ANY_TOKEN,
) -> str:
    numbers = struct.pack("<II?", start, next_token, is_checkpoint)
    return digest((parent + owner).encode() + numbers + tokens)


def write_block(file: BinaryIO, block: Block, data: BlockData) -> None:
    parts = (_describe(block), *data)
    file.write(_MAGIC + _checksum(parts))
    file.writelines(parts)


def read_block(file: BinaryIO, name: str) -> Block:
    """Read a file's header, and check that it implies the file's size and name."""
    prefix_size = len(_MAGIC) + _CHECKSUM_BYTES
    head = file.read(prefix_size + _FIELDS.size)
    if len(head) < prefix_size + _FIELDS.size or not head.startswith(_MAGIC):
        raise DamagedError("it is not a snapshot")
    parent, owner, end_bits, start, next_token, message_end, seconds, *sizes = _FIELDS.unpack_from(
        head, prefix_size
    )
    cells, state, model_size, tokens_size = sizes
    model = file.read(min(model_size, _MAX_MODEL_NAME)).decode(errors="replace")
    tokens = file.read(tokens_size)
    bits = int.from_bytes(end_bits, "little")
    ends = tuple(start + bit + 1 for bit in range(bits.bit_length()) if bits >> bit & 1)
    block = Block(
        name,
        parent.hex(),
        start,
        tokens,
        message_end,
        seconds,
        cells,
        state,
        model,
        owner.hex(),
        ends,
        next_token,
    )
    if block.size != os.fstat(file.fileno()).st_size:
        raise DamagedError("it does not have the size that it states")
    implied = block_name(block.parent, start, tokens, block.is_checkpoint, block.owner, next_token)
    if implied != name or not math.isfinite(seconds):
        raise DamagedError("its head is wrong, or it belongs to another model")
    return block


def read_contents(file: BinaryIO, name: str) -> BlockData:
    block = read_block(file, name)
    data = BlockData(bytearray(block.cells_size), bytearray(block.state_size))
    for part in data:
        file.readinto(part)  # type: ignore[attr-defined]
    file.seek(len(_MAGIC))
    if file.read(_CHECKSUM_BYTES) != _checksum((_describe(block), *data)):
        raise DamagedError("its checksum is wrong")
    return data


def _describe(block: Block) -> bytes:
    model = block.model.encode()
    end_bits = sum(1 << (end - block.start - 1) for end in block.prompt_ends)
    fields = _FIELDS.pack(
        bytes.fromhex(block.parent),
        bytes.fromhex(block.owner),
        end_bits.to_bytes(BLOCK_TOKENS // 8, "little"),
        block.start,
        block.next_token,
        block.message_end,
        block.seconds,
        block.cells_size,
        block.state_size,
        len(model),
        len(block.tokens),
    )
    return fields + model + block.tokens


def _checksum(parts: tuple[bytes | bytearray, ...]) -> bytes:
    checksum = xxhash.xxh3_128()
    for part in parts:
        checksum.update(part)
    return checksum.digest()


class Held(Protocol):
    @property
    def block(self) -> Block: ...
    @property
    def used_at(self) -> float: ...
    @property
    def is_pinned(self) -> bool: ...


Item = TypeVar("Item", bound=Held)


def eviction_order(items: Iterable[Item], kept: set[str], now: float) -> Iterator[Item]:
    """Yields the blocks that save the least time per byte, and were used longest ago, first.

    A block comes only after all its descendants, so the ancestors of a `kept` block never come.
    """
    by_name = {item.block.name: item for item in items}
    children = Counter(item.block.parent for item in by_name.values())
    leaves: list[tuple[float, str]] = []

    def offer(name: str) -> None:
        if name in by_name and not children[name] and name not in kept:
            block, age = by_name[name].block, max(now - by_name[name].used_at, 1e-3)
            heapq.heappush(leaves, (block.seconds / block.size / age, name))

    for name in by_name:
        offer(name)
    while leaves:
        item = by_name[heapq.heappop(leaves)[1]]
        yield item
        children[item.block.parent] -= 1
        offer(item.block.parent)


def expired(items: Collection[Item], cutoff: float) -> list[Item]:
    """The blocks that lead neither to a pin nor to a block that was used since `cutoff`."""
    kept = {item.block.name for item in items if item.is_pinned or item.used_at >= cutoff}
    return list(eviction_order(items, kept, cutoff))


def expiry_interval(expiry: float) -> float:
    """The seconds between two searches for expired blocks."""
    return min(max(expiry / 4, 0.5), 300)
