"""Makes one GGUF of another, or of the parts of a split one, through llama.cpp."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from puna.errors import PunaError
from puna.importing.file_types import FileType
from puna.importing.progress import ProgressCallback
from puna.llama.quantize import quantize
from puna.types import Progress

_FULL_DISK_BYTES = 2**20


def link_parts(parts: Sequence[Path], folder: Path) -> Path:
    """Gives the first link. llama.cpp finds the others by their names."""
    count = len(parts)
    links = [folder / f"part-{index + 1:05}-of-{count:05}.gguf" for index in range(count)]
    for link, part in zip(links, parts, strict=True):
        link.symlink_to(part.absolute())
    return links[0]


def rewrite_gguf(
    source: Path,
    source_bytes: int,
    destination: Path,
    file_type: FileType | None,
    report: ProgressCallback,
    *,
    realign: bool = False,
) -> None:
    """Without a `file_type`, every tensor is copied as it is."""
    status = f"quantizing to {file_type.name}" if file_type else "joining the parts of the GGUF"

    def on_progress(done: int, tensor_count: int) -> None:
        # In bytes, which is how clients print any count.
        report(Progress(status, None, source_bytes, source_bytes * done // max(1, tensor_count)))

    code = file_type.code if file_type else None
    try:
        fallbacks = quantize(source, destination, code, on_progress, realign=realign)
    except PunaError:
        # llama.cpp says no more of a failed write than "iostream error".
        if shutil.disk_usage(destination.parent).free < _FULL_DISK_BYTES:
            raise PunaError(f"the disk of {destination.parent} filled up while {status}") from None
        raise
    if file_type and fallbacks:
        report(Progress(fallback_warning(fallbacks, file_type)))


def fallback_warning(tensor_count: int, file_type: FileType) -> str:
    return (
        f"warning: a larger type is used for {tensor_count} of the tensors, "
        f"whose rows do not fill the blocks of {file_type.name}"
    )
