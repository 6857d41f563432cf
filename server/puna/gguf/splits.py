"""GGUFs in several files, which llama.cpp finds by name: `<stem>-00001-of-00003.gguf`."""

import re
from dataclasses import replace
from pathlib import Path

from puna.errors import ModelFileError
from puna.gguf.header import Header, read_header

_PART = re.compile(r"(?P<stem>.+)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.gguf", re.DOTALL)


def stem_of(path: Path) -> str:
    match = _PART.fullmatch(path.name)
    return match["stem"] if match else path.stem


def parts_of(path: Path) -> list[Path]:
    """Returns all the files of the model that `path` is part of, whether or not they exist."""
    match = _PART.fullmatch(path.name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [path]
    return [
        path.with_name(f"{match['stem']}-{number:05}-of-{match['count']}.gguf")
        for number in range(1, int(match["count"]) + 1)
    ]


def is_complete(first: Path) -> bool:
    return all(part.exists() for part in parts_of(first))


def read_whole_header(first: Path) -> Header:
    return as_one(read_parts(first))


def as_one(parts: list[Header]) -> Header:
    """Combines the first part's metadata with the tensors of all parts."""
    return replace(parts[0], tensors=[tensor for part in parts for tensor in part.tensors])


def read_parts(first: Path) -> list[Header]:
    """Reads every part's header. An error names the part that caused it."""
    parts = parts_of(first)
    header = _read_part(first)
    count = max(1, header.integer("split.count", 1))
    if count != len(parts):
        raise ModelFileError(
            f"{first} says that its model has {count} part(s), but its name says {len(parts)}; "
            "parts must be named <name>-00001-of-0000N.gguf, and a whole model otherwise"
        )
    headers = [header, *map(_read_part, parts[1:])]
    for number, part in enumerate(headers):
        place = (part.integer("split.no", 0), part.integer("split.count", count) or 1)
        if place != (number, count):
            raise ModelFileError(f"{part.path} is not part {number + 1} of {count} of its model")
    return headers


def read_stored_parts(blobs: list[Path]) -> list[Header]:
    """Returns the parts in order. Of several unsplit GGUFs, only the first counts, as in Ollama."""
    first = read_header(blobs[0])
    if (count := first.integer("split.count", 1)) <= 1:
        return [first]
    headers = [first, *map(read_header, blobs[1:])]
    headers.sort(key=lambda part: part.integer("split.no", 0))
    places = [(part.integer("split.no", 0), part.integer("split.count", 1)) for part in headers]
    if len(places) != count or places != [(number, count) for number in range(count)]:
        raise ModelFileError(f"is split into {count} parts, and the model does not have each once")
    return headers


def first_part_of(whole: Path, count: int) -> Path:
    return whole.with_name(f"{whole.stem}-00001-of-{count:05}.gguf")


def _read_part(path: Path) -> Header:
    try:
        return read_header(path)
    except ModelFileError as error:
        raise ModelFileError(f"{path} {error}") from None
    except FileNotFoundError:
        raise ModelFileError(f"{path} is missing") from None
    except OSError as error:
        raise ModelFileError(f"{path} cannot be read ({error.strerror})") from None
