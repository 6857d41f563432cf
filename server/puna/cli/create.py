"""`puna create`: reads a Modelfile, uploads the files that it names, and calls /api/create."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from puna.cli.client import ApiClient
from puna.cli.progress import Steps
from puna.cli.terminal import warn
from puna.errors import BadRequestError, ModelFileError, PunaError
from puna.gguf.checks import is_projector
from puna.gguf.header import read_header
from puna.gguf.splits import parts_of, stem_of
from puna.options import PARAMETER_TYPES, merge_options
from puna.store.modelfile import Modelfile, parse_modelfile
from puna.store.names import ModelName
from puna.util.disk import digest_of_file

# A folder may hold its weights in two layouts, so only the first pattern that matches is used.
_SAFETENSORS = (
    r"model[^/]*\.safetensors",
    r"consolidated[^/]*\.safetensors",
    r"[^/]*\.safetensors",
)
# This matches the config, the tokenizer, the chat template, and the card, which has the licence.
_METADATA = r".*\.(json|jinja)|(.*/)?(tokenizer\.model|vocab\.txt)|readme\.md"
_PICKLES = r"pytorch_model[^/]*\.bin|[^/]*\.pth"
_COMPANION = re.compile("mmproj|projector|^mtp-", re.IGNORECASE)

_MAX_MODELFILE = 16 * 2**20
_CHUNK_BYTES = 2**20
_INSTRUCTIONS = {"template": "TEMPLATE", "from": "FROM", "files": "FROM", "adapters": "ADAPTER"}
_INSTRUCTIONS |= {"draft": "DRAFT", "draft_files": "DRAFT"}


def find_modelfile(given: Path | None) -> tuple[Modelfile, Path]:
    """Without any Modelfile, the weights in the current folder are used as `FROM .`."""
    path = given or Path("Modelfile")
    if not given and not path.exists():
        suffixes = {file.suffix.lower() for file in Path().iterdir()}
        if suffixes & {".gguf", ".safetensors"}:
            return Modelfile(sources=["."]), path
    return read_modelfile(path), path


def read_modelfile(path: Path) -> Modelfile:
    if not path.exists():
        raise PunaError(f"{path} not found; name the Modelfile with -f")
    with path.open("rb") as file:
        data = file.read(_MAX_MODELFILE + 1)
    if data.startswith(b"GGUF"):
        raise PunaError(f"{path} is a GGUF, not a Modelfile; write one with the line: FROM {path}")
    if len(data) > _MAX_MODELFILE:
        raise PunaError(f"{path} is over the limit of {_MAX_MODELFILE >> 20} MiB for a Modelfile")
    try:
        modelfile = parse_modelfile(data, PARAMETER_TYPES)
    except BadRequestError as error:
        raise PunaError(f"{path}: {error}") from None
    for warning in modelfile.warnings:
        warn(f"{path}: {warning}")
    return modelfile


def create_model(
    client: ApiClient,
    name: str,
    modelfile: Modelfile,
    path: Path,
    *,
    quantize: str = "",
    draft_quantize: str = "",
) -> None:
    """Checks everything that the client can check before it uploads anything."""
    ModelName.parse(name)
    _check_parameters(modelfile, path)
    base, files = _sources(modelfile, path)
    adapters = _adapters(modelfile, path)
    draft, draft_files = _draft(modelfile, path)
    with Steps(is_logged=False) as steps:
        steps.show("gathering model components")
        digests = {label: _upload(client, label, file, steps) for label, file in files.items()}
        loras = {label: _upload(client, label, file, steps) for label, file in adapters.items()}
        drafts = {label: _upload(client, label, file, steps) for label, file in draft_files.items()}
        lines = client.stream(
            "/api/create",
            model=name,
            files=digests or None,
            adapters=loras or None,
            draft=draft,
            draft_files=drafts or None,
            quantize=quantize or None,
            draft_quantize=draft_quantize or None,
            template=modelfile.template,
            system=modelfile.system,
            license=modelfile.licenses,
            parameters=modelfile.parameters,
            messages=[{"role": m.role, "content": m.content} for m in modelfile.messages],
            renderer=modelfile.renderer,
            parser=modelfile.parser,
            requires=modelfile.requires,
            **{"from": base},
        )
        try:
            steps.follow(lines, shows_success=False)
        except PunaError as error:
            # The server's errors start with the name of the field that caused them.
            field, _, message = str(error).partition(": ")
            instruction = _INSTRUCTIONS.get(field)
            if instruction not in modelfile.lines:
                raise
            raise _error_at(modelfile, path, instruction, message) from None


def _error_at(
    modelfile: Modelfile, path: Path, instruction: str, message: object, index: int = -1
) -> PunaError:
    lines = modelfile.lines.get(instruction)
    return PunaError(f"{path}: line {lines[index]}: {message}" if lines else str(message))


def _check_parameters(modelfile: Modelfile, path: Path) -> None:
    for key, value in modelfile.parameters.items():
        try:
            merge_options({}, {key: value}, within="")
        except BadRequestError as error:
            raise _error_at(modelfile, path, f"PARAMETER {key}", error) from None


def _sources(modelfile: Modelfile, path: Path) -> tuple[str | None, dict[str, Path]]:
    """Returns the model to build on, if any, and the files to upload."""
    base = None
    files: dict[str, Path] = {}
    for index, source in enumerate(modelfile.sources):
        try:
            found = _local_files(source, path.parent, may_be_a_name=index == 0)
            if base:
                _require_projector(found)
        except PunaError as error:
            raise _error_at(modelfile, path, "FROM", error, index) from None
        base = base if found else source
        files |= {f"{index}/{name}" if name in files else name: found[name] for name in found}
    return base, files


def _adapters(modelfile: Modelfile, path: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for index, source in enumerate(modelfile.adapters):
        try:
            file = _adapter_file(source, path.parent)
        except PunaError as error:
            raise _error_at(modelfile, path, "ADAPTER", f"ADAPTER: {error}", index) from None
        files[f"{index}/{file.name}" if file.name in files else file.name] = file
    return files


def _draft(modelfile: Modelfile, path: Path) -> tuple[str | None, dict[str, Path]]:
    """Returns the model in the store that is the draft, or else the files to upload."""
    files: dict[str, Path] = {}
    for index, source in enumerate(modelfile.drafts):
        try:
            found = _local_files(source, path.parent, may_be_a_name=len(modelfile.drafts) == 1)
        except PunaError as error:
            raise _error_at(modelfile, path, "DRAFT", error, index) from None
        if not found:
            return source, {}
        files |= {f"{index}/{name}" if name in files else name: found[name] for name in found}
    return None, files


def _upload(client: ApiClient, name: str, path: Path, steps: Steps) -> str:
    digest, size = digest_of_file(path), path.stat().st_size

    def report(sent: int) -> None:
        steps.show(f"copying {name}", total=size, completed=sent)

    def chunks() -> Iterator[bytes]:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk
                report(file.tell())

    if not client.has_blob(digest):
        client.add_blob(digest, chunks())
    report(size)
    return digest


def _local_files(source: str, folder: Path, *, may_be_a_name: bool) -> dict[str, Path]:
    """Returns the files by their upload names, or nothing if `source` is a model's name."""
    path = _path_of(source, folder)
    if path.is_dir():
        return _model_files(path)
    if path.is_file():
        return _with_other_parts(path)
    if not may_be_a_name or source.startswith((".", "/", "~")) or source.lower().endswith(".gguf"):
        raise PunaError(f"the file {path} was not found")
    return {}


def _adapter_file(source: str, folder: Path) -> Path:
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


def _require_projector(files: dict[str, Path]) -> None:
    for path in files.values():
        with suppress(ModelFileError):
            if is_projector(read_header(path)):
                continue
        raise PunaError(f"{path} is not a projector, and only that can follow a model's name")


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
        metadata = matching(_METADATA)
        for path in metadata.values():
            _require_inside(path, folder)
        return metadata | weights
    if ggufs := matching(r"[^/]*\.gguf"):
        models = {stem_of(Path(name)) for name in ggufs if not _COMPANION.search(name)}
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
        home = home.parents[2]  # In the Hugging Face cache, snapshots are links to its blobs.
    if not path.resolve().is_relative_to(home):
        raise PunaError(f"{path} is a link that leads out of its folder; copy the file there")
