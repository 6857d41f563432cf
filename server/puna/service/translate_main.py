"""The process that translates one GGUF, so that the front stays small and quick."""

import threading
from functools import partial
from pathlib import Path

from filelock import FileLock

from puna.disk.drafts import remove_abandoned_drafts
from puna.errors import ModelFileError, PunaError
from puna.store.dialects import PROJECTOR_SUFFIX, find_dialect
from puna.store.dialects.writing import write_translation
from puna.store.gguf_header import read_header
from puna.store.stamps import Stamp
from puna.worker.channel import Parent


def _translate(source: Path, destination: Path) -> None:
    folder = destination.parent
    try:
        with FileLock(folder / "lock"):  # another server may share PUNA_HOME
            if destination.exists():
                return
            remove_abandoned_drafts(folder)
            for outdated in folder.glob(f"*{destination.suffix}"):
                outdated.unlink()
            stamp, header = Stamp.of(source), read_header(source)
            dialect = find_dialect(header)
            translation = dialect.translation if dialect else None
            if translation and destination.suffix == PROJECTOR_SUFFIX:
                translation = translation.projector
            if translation:
                write_translation(header, translation.plan(header), destination)
            if not (destination.exists() and stamp.is_current()):
                destination.unlink(missing_ok=True)
                raise ModelFileError("its file changed meanwhile; try again")
    except OSError as error:
        raise PunaError(str(error)) from None


def main() -> None:
    parent = Parent()
    # The work is on a thread so that this one can see the front go, and end the process.
    for request_id, request in parent.requests():
        if isinstance(request, tuple):
            work = partial(_translate, *request)
            threading.Thread(target=parent.answer, args=(request_id, work)).start()


if __name__ == "__main__":
    main()
