"""The process that translates one GGUF, so that the front stays small and quick."""

from pathlib import Path

from filelock import FileLock

from puna.disk.drafts import remove_abandoned_files
from puna.disk.space import writing_in
from puna.errors import ModelFileError
from puna.store.dialects import PROJECTOR_SUFFIX
from puna.store.dialects.families import find_ollama_layout
from puna.store.dialects.writing import write_translation
from puna.store.gguf_header import read_header
from puna.store.stamps import Stamp
from puna.worker.channel import Parent


def _translate(source: Path, destination: Path) -> None:
    folder = destination.parent
    with writing_in(folder), FileLock(folder / "lock"):  # another server may share PUNA_HOME
        if destination.exists():
            return
        remove_abandoned_files(folder)
        for outdated in folder.glob(f"*{destination.suffix}"):
            outdated.unlink()
        stamp, header = Stamp.of(source), read_header(source)
        ollama_layout = find_ollama_layout(header)
        translation = ollama_layout.translation if ollama_layout else None
        if translation and destination.suffix == PROJECTOR_SUFFIX:
            translation = translation.projector
        if translation:
            write_translation(header, translation.plan(header), destination)
        if not (destination.exists() and stamp.is_current()):
            destination.unlink(missing_ok=True)
            raise ModelFileError("its file changed meanwhile; try again")


if __name__ == "__main__":
    Parent().serve(lambda paths, _: _translate(*paths))
