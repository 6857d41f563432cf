"""The child process that translates a GGUF from Ollama's layout to llama.cpp's.

A projector becomes a whole GGUF. A text model becomes a split GGUF of two parts. The first has the
new keys, and the tensors whose bytes change. The second is a link to the source, which
`native/tensors_in_place.h` makes llama.cpp read with another header. That header is in the first
part's key `puna.in_place.v1.header`. It lists the other tensors, and has three keys of raw bytes:

puna.in_place.v1.offsets         each tensor's place in the source, as a uint64
puna.in_place.v1.table           the source's own list of tensors, by which it is recognised
puna.in_place.v1.table_offset    that list's place in the source, as a uint64
"""

import struct
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from puna.errors import ModelFileError
from puna.gguf.header import (
    ARRAY,
    STRING,
    TENSOR_TYPES,
    USUAL_ALIGNMENT,
    Array,
    Header,
    read_exactly,
    read_header,
)
from puna.gguf.ollama_layouts import PROJECTOR_SUFFIX, find_ollama_layout
from puna.gguf.splits import is_complete, parts_of
from puna.gguf.translation_plan import (
    Kept,
    OutputTensor,
    TranslationPlan,
    Value,
)
from puna.ipc.channel import Parent
from puna.util.disk import atomic_file_in, remove_abandoned_files, require_free_space, writing_in
from puna.util.stamps import Stamp

_SPARE_DISK_BYTES = 2**26
_UINT8, _UINT16, _INT32 = 0, 2, 5
_SCALAR_TYPES = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}  # GGUF type, struct code
_ITEM_TYPES = _SCALAR_TYPES | {int: (_INT32, "i")}
_IN_PLACE = "puna.in_place.v1"


def write_translation(header: Header, plan: TranslationPlan, destination: Path) -> None:
    """A destination that is named as the first of two parts gets only the tensors that change."""
    _, *links = parts_of(destination)
    in_place = [each for each in plan.tensors if links and _can_stay(header, each)]
    staying = {id(each) for each in in_place}
    stored = [each for each in plan.tensors if id(each) not in staying]
    with header.path.open("rb") as source:
        values = {key: _pack_value(header, source, each) for key, each in plan.metadata.items()}
        if links:
            values |= _split_keys(len(plan.tensors))
            values[f"{_IN_PLACE}.header"] = _pack_bytes(_second_header(header, source, in_place))
        head = _pack_header(values, stored)
        needed = len(head) + sum(each.size for each in stored) + _SPARE_DISK_BYTES
        remedy = "make room, or set PUNA_HOME to a larger disk"
        require_free_space(destination.parent, needed, "the translation", remedy=remedy)
        with atomic_file_in(destination.parent) as output:
            output.write(head)
            for tensor in stored:
                # Most text models store no tensor, and numpy would double their translation's time.
                from puna.convert.rewritten_tensors import tensor_chunks

                for chunk in tensor_chunks(source, header.data_start, tensor):
                    output.write(chunk)
                output.write(_padding(tensor.size))
            for link in links:
                link.unlink(missing_ok=True)
                link.symlink_to(header.path.absolute())
            output.publish(destination)


def _can_stay(header: Header, tensor: OutputTensor) -> bool:
    """ggml aborts on a mapped tensor that is not aligned, and a file may ask for less than it."""
    is_aligned = (header.data_start + tensor.sources[0].offset) % USUAL_ALIGNMENT == 0
    return tensor.is_unchanged and is_aligned and tensor.kind in TENSOR_TYPES


def _second_header(header: Header, source: BinaryIO, tensors: list[OutputTensor]) -> bytes:
    offsets = [header.data_start + each.sources[0].offset for each in tensors]
    table_offset = source.seek(max(span.stop for span in header.spans.values()))
    own = {
        "offsets": struct.pack(f"<{len(offsets)}Q", *offsets),
        "table": source.read(header.data_start - table_offset),
        "table_offset": struct.pack("<Q", table_offset),
    }
    values = {f"{_IN_PLACE}.{name}": _pack_bytes(data) for name, data in own.items()}
    return _pack_header({"split.no": struct.pack("<IH", _UINT16, 1)} | values, tensors)


def _split_keys(tensor_count: int) -> dict[str, bytes]:
    return {
        "split.no": struct.pack("<IH", _UINT16, 0),
        "split.count": struct.pack("<IH", _UINT16, 2),
        "split.tensors.count": struct.pack("<Ii", _INT32, tensor_count),
    }


def _pack_header(values: dict[str, bytes], tensors: list[OutputTensor]) -> bytes:
    entries, offset = [_pack_text(key) + value for key, value in values.items()], 0
    for tensor in tensors:
        dimensions = len(tensor.shape)
        info = struct.pack(f"<I{dimensions}QIQ", dimensions, *tensor.shape, tensor.kind, offset)
        entries.append(_pack_text(tensor.name) + info)
        offset += tensor.size + len(_padding(tensor.size))
    head = b"".join([b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(values)), *entries])
    return head + _padding(len(head))


def _pack_value(header: Header, source: BinaryIO, value: Value) -> bytes:
    """Encodes a type and a value. Kept values are copied raw, so that invalid UTF-8 survives."""
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _pack_text(value)
    if isinstance(value, tuple):
        kind, code = _ITEM_TYPES[type(value[0])]
        return struct.pack(f"<IIQ{len(value)}{code}", ARRAY, kind, len(value), *value)
    if isinstance(value, bytes):
        return _pack_bytes(value)
    if not isinstance(value, Kept):
        if isinstance(value, int) and not 0 <= value < 2**32:
            raise ModelFileError(f"its header gives the size {value}")
        kind, code = _SCALAR_TYPES[type(value)]
        return struct.pack(f"<I{code}", kind, value)
    array = header.metadata[value.key]
    if isinstance(array, Array) and value.length is not None and value.length < array.length:
        source.seek(array.offset)
        items = read_exactly(source, header.offset_of_item(array, value.length) - array.offset)
        return struct.pack("<IIQ", ARRAY, array.kind, value.length) + items
    span = header.spans[value.key]
    source.seek(span.start)
    return read_exactly(source, len(span))


def _pack_text(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _pack_bytes(data: bytes) -> bytes:
    return struct.pack("<IIQ", ARRAY, _UINT8, len(data)) + data


def _padding(size: int) -> bytes:
    return bytes(-size % USUAL_ALIGNMENT)


def _translate(source: Path, destination: Path) -> None:
    folder = destination.parent
    with writing_in(folder), FileLock(folder / "lock"):  # Another server may share PUNA_HOME.
        if is_complete(destination):
            return
        remove_abandoned_files(folder)
        for outdated in folder.glob(f"*{destination.suffix}"):
            outdated.unlink()
        stamp, header = Stamp.of(source), read_header(source)
        layout = find_ollama_layout(header)
        translation = layout.translation if layout else None
        if translation and destination.suffix == PROJECTOR_SUFFIX:
            translation = translation.projector
        if translation:
            write_translation(header, translation.plan(header), destination)
        if not (destination.exists() and stamp.is_current()):
            for part in parts_of(destination):
                part.unlink(missing_ok=True)
            raise ModelFileError("its file changed meanwhile; try again")


if __name__ == "__main__":
    Parent().serve(lambda request, _: _translate(request.source, request.destination))
