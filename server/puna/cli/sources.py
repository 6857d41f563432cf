"""Which files a FROM or an ADAPTER means."""

import re
from contextlib import suppress
from pathlib import Path

from puna.errors import ModelFileError, PunaError
from puna.store.gguf_header import read_header
from puna.store.projectors import is_projector
from puna.store.splits import parts_of, stem_of

# A folder may hold its weights twice; the first of these that it has is taken.
_SAFETENSORS = (
    r"model[^/]*\.safetensors",
    r"consolidated[^/]*\.safetensors",
    r"[^/]*\.safetensors",
)
# The config, the tokenizer, the chat template, and the card, which has the licence.
_DESCRIPTIONS = r".*\.(json|jinja)|(.*/)?(tokenizer\.model|vocab\.txt)|readme\.md"
_PICKLES = r"pytorch_model[^/]*\.bin|[^/]*\.pth"
_PROJECTOR = re.compile("mmproj|projector", re.IGNORECASE)


def local_files(source: str, folder: Path, *, may_be_a_name: bool) -> dict[str, Path]:
    """The files by the names to send them under; none if `source` means a model."""
    path = _path_of(source, folder)
    if path.is_dir():
        return _model_files(path)
    if path.is_file():
        return _with_other_parts(path)
    if not may_be_a_name or source.startswith((".", "/", "~")) or source.lower().endswith(".gguf"):
        raise PunaError(f"the file {path} was not found")
    return {}


def adapter_file(source: str, folder: Path) -> Path:
    path = _path_of(source, folder)
    if not path.exists():
        raise PunaError(f"the file {path} was not found")
    found = sorted(path.glob("[!.]*.gguf")) if path.is_dir() else [path]
    if len(found) > 1:
        raise PunaError(f"the folder {path} holds {len(found)} GGUFs; name one of them")
    if not found or path.suffix.lower() == ".safetensors":
        raise PunaError(
            f"{path} is not a GGUF; convert the adapter with llama.cpp's convert_lora_to_gguf.py"
        )
    return found[0]


def require_projector(files: dict[str, Path]) -> None:
    for path in files.values():
        with suppress(ModelFileError):
            if is_projector(read_header(path)):
                continue
        raise PunaError(f"{path} is not a projector, and only that can follow a model's name")


def has_weights(folder: Path) -> bool:
    return any(path.suffix.lower() in (".gguf", ".safetensors") for path in folder.iterdir())


def _path_of(source: str, folder: Path) -> Path:
    return folder / (Path(source).expanduser() if source.startswith("~/") else source)


def _with_other_parts(path: Path) -> dict[str, Path]:
    parts = parts_of(path)
    if missing := next((part for part in parts if not part.is_file()), None):
        raise PunaError(f"{path} is a part of a split GGUF, whose part {missing} was not found")
    return {part.name: part for part in parts}


def _model_files(folder: Path) -> dict[str, Path]:
    paths = sorted([*folder.glob("[!.]*"), *folder.glob("[!.]*/[!.]*")])
    names = [path.relative_to(folder).as_posix() for path in paths]

    def matching(pattern: str) -> dict[str, Path]:
        found = (name for name in names if re.fullmatch(pattern, name, re.IGNORECASE))
        return {name: folder / name for name in found if not (folder / name).is_dir()}

    if weights := next(filter(None, map(matching, _SAFETENSORS)), None):
        descriptions = matching(_DESCRIPTIONS)
        for path in descriptions.values():
            _require_inside(path, folder)
        return descriptions | weights
    if ggufs := matching(r"[^/]*\.gguf"):
        models = {stem_of(Path(name)) for name in ggufs if not _PROJECTOR.search(name)}
        if len(models) > 1:
            raise PunaError(
                f"the folder {folder} holds {len(models)} GGUF models; name one of them: "
                + ", ".join(ggufs)
            )
        return ggufs
    if pickles := matching(_PICKLES):
        raise PunaError(
            f"{folder} has PyTorch weights ({min(pickles)}), which Puna does not read; "
            "get the model as safetensors or as a GGUF"
        )
    raise PunaError(f"the folder {folder} holds no GGUF and no safetensors files")


def _require_inside(path: Path, folder: Path) -> None:
    """A link in a downloaded folder must not put a private file into a model."""
    home = folder.resolve()
    if home.parent.name == "snapshots" and home.parent.parent.name.startswith("models--"):
        home = home.parents[2]  # the Hugging Face cache, whose snapshots are links to its blobs
    if not path.resolve().is_relative_to(home):
        raise PunaError(f"{path} is a link that leads out of its folder; copy the file there")
