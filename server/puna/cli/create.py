"""`puna create`: from a Modelfile to uploads and one /api/create."""

from collections.abc import Iterator
from pathlib import Path

from puna.cli.client import ApiClient
from puna.cli.progress import Steps
from puna.cli.sources import adapter_file, has_weights, local_files, require_projector
from puna.cli.terminal import warn
from puna.disk.digests import digest_of_file
from puna.errors import BadRequestError, PunaError
from puna.options import PARAMETER_TYPES, merge_options
from puna.store.modelfile.contents import Modelfile
from puna.store.modelfile.reader import parse_modelfile
from puna.store.names import ModelName

_LARGEST_MODELFILE = 16 * 2**20
_CHUNK_BYTES = 2**20
_INSTRUCTIONS = {"template": "TEMPLATE", "from": "FROM", "files": "FROM", "adapters": "ADAPTER"}


def find_modelfile(given: Path | None) -> tuple[Modelfile, Path]:
    """Where none is given and none is here, the weights in this folder stand for one."""
    path = given or Path("Modelfile")
    if not given and not path.exists() and has_weights(Path()):
        return Modelfile(sources=["."]), path
    return read_modelfile(path), path


def read_modelfile(path: Path) -> Modelfile:
    if not path.exists():
        raise PunaError(f"{path} not found; name the Modelfile with -f")
    with path.open("rb") as file:
        data = file.read(_LARGEST_MODELFILE + 1)
    if data.startswith(b"GGUF"):
        raise PunaError(f"{path} is a GGUF, not a Modelfile; write one with the line: FROM {path}")
    if len(data) > _LARGEST_MODELFILE:
        raise PunaError(
            f"{path} is over the limit of {_LARGEST_MODELFILE >> 20} MiB for a Modelfile"
        )
    try:
        modelfile = parse_modelfile(data, PARAMETER_TYPES)
    except BadRequestError as error:
        raise PunaError(f"{path}: {error}") from None
    for warning in modelfile.warnings:
        warn(f"{path}: {warning}")
    return modelfile


def create_model(
    client: ApiClient, name: str, modelfile: Modelfile, path: Path, *, quantize: str = ""
) -> None:
    """All that can be refused here is refused before the first upload."""
    ModelName.parse(name)
    _check_instructions(modelfile, path)
    base, files = _sources(modelfile, path)
    adapters = _adapters(modelfile, path)
    with Steps(is_logged=False) as steps:
        steps.show("gathering model components")
        digests = {label: _upload(client, label, file, steps) for label, file in files.items()}
        loras = {label: _upload(client, label, file, steps) for label, file in adapters.items()}
        lines = client.stream(
            "/api/create",
            model=name,
            files=digests or None,
            adapters=loras or None,
            quantize=quantize or None,
            template=modelfile.template,
            system=modelfile.system,
            license=modelfile.licenses,
            parameters=modelfile.parameters,
            messages=[{"role": each.role, "content": each.content} for each in modelfile.messages],
            renderer=modelfile.renderer,
            parser=modelfile.parser,
            requires=modelfile.requires,
            **{"from": base},
        )
        try:
            steps.follow(lines, shows_success=False)
        except PunaError as error:
            # The server's errors start with the field at fault.
            field, _, message = str(error).partition(": ")
            instruction = _INSTRUCTIONS.get(field)
            if instruction not in modelfile.lines:
                raise
            raise _fault(modelfile, path, instruction, message) from None


def _fault(
    modelfile: Modelfile, path: Path, instruction: str, message: object, index: int = -1
) -> PunaError:
    lines = modelfile.lines.get(instruction)
    return PunaError(f"{path}: line {lines[index]}: {message}" if lines else str(message))


def _check_instructions(modelfile: Modelfile, path: Path) -> None:
    for key, value in modelfile.parameters.items():
        try:
            merge_options({}, {key: value}, within="")
        except BadRequestError as error:
            raise _fault(modelfile, path, f"PARAMETER {key}", error) from None


def _sources(modelfile: Modelfile, path: Path) -> tuple[str | None, dict[str, Path]]:
    """The model to build on, if any, and the files to upload."""
    base = None
    files: dict[str, Path] = {}
    for index, source in enumerate(modelfile.sources):
        try:
            found = local_files(source, path.parent, may_be_a_name=index == 0)
            if base:
                require_projector(found)
        except PunaError as error:
            raise _fault(modelfile, path, "FROM", error, index) from None
        base = base if found else source
        files |= {f"{index}/{name}" if name in files else name: found[name] for name in found}
    return base, files


def _adapters(modelfile: Modelfile, path: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for index, source in enumerate(modelfile.adapters):
        try:
            file = adapter_file(source, path.parent)
        except PunaError as error:
            raise _fault(modelfile, path, "ADAPTER", f"ADAPTER: {error}", index) from None
        files[f"{index}/{file.name}" if file.name in files else file.name] = file
    return files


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
