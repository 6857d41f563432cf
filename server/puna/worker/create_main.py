"""The process that converts, quantises or joins the weights of one new model."""

import hashlib
import os
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

from puna.disk.space import require_free_space
from puna.errors import ModelFileError
from puna.importing.convert import convert_upload
from puna.importing.file_types import FileType, quantization_named
from puna.importing.progress import Report, throttled
from puna.importing.rewrite import link_parts, rewrite_gguf
from puna.importing.uploads import link_checkpoint
from puna.types import Progress
from puna.worker.channel import Parent
from puna.worker.create_messages import Checkpoint, GgufParts, MadeWeights, MakeWeights

_NICENESS = 10  # replies that are being generated come first


def make_weights(request: MakeWeights, report: Report) -> MadeWeights:
    """Whatever can be refused is refused before the first report."""
    file_type = quantization_named(request.quantize) if request.quantize else None
    result = request.scratch / "model.gguf"
    if isinstance(request.source, Checkpoint):
        _convert(request.source, result, file_type, report)
    else:
        _rewrite(request.source, result, file_type, report)
    report(Progress("verifying conversion"))
    with result.open("rb") as file:
        os.fsync(file.fileno())
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return MadeWeights(result, f"sha256:{digest}", result.stat().st_size)


def _convert(source: Checkpoint, result: Path, file_type: FileType | None, report: Report) -> None:
    folder = result.with_name("checkpoint")
    try:
        link_checkpoint(source.files, folder)
        convert_upload(folder, result, file_type, report)
    except ModelFileError as error:
        raise ModelFileError(f"files: {error}") from None


def _rewrite(source: GgufParts, result: Path, file_type: FileType | None, report: Report) -> None:
    size = sum(path.stat().st_size for path in source.paths)
    needed = file_type.bytes_for(source.weight_count) if file_type else size
    require_free_space(result.parent, needed, "writing the new GGUF")
    first = link_parts(source.paths, result.parent)
    realign = source.has_own_alignment
    rewrite_gguf(first, size, result, file_type, throttled(report), realign=realign)


def _with_bar(progress: Progress) -> Progress:
    """Clients draw a bar for each digest. A result has none yet, so its step stands in."""
    if progress.total is None:
        return progress
    digest = hashlib.sha256(progress.status.encode()).hexdigest()
    return replace(progress, digest=f"sha256:{digest}")


def _serve(parent: Parent, request_id: int, request: MakeWeights) -> None:
    def report(progress: Progress) -> None:
        parent.send([(request_id, _with_bar(progress), False)])

    parent.answer(request_id, partial(make_weights, request, report))


def main() -> None:
    os.nice(_NICENESS)
    parent = Parent()
    # The work is on a thread so that this one can see the front go, and end the process.
    for request_id, request in parent.requests():
        if isinstance(request, MakeWeights):
            threading.Thread(target=_serve, args=(parent, request_id, request)).start()


if __name__ == "__main__":
    main()
