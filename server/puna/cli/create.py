"""`puna create`: from a Modelfile to uploads and one /api/create."""

import sys
from pathlib import Path

from puna.cli.client import Client
from puna.errors import BadRequestError, PunaError
from puna.options import PARAMETER_TYPES, merge_options
from puna.store.modelfile import Modelfile, parse_modelfile

_LARGEST_MODELFILE = 16 * 2**20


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
        print(f"Warning: {path}: {warning}", file=sys.stderr)
    return modelfile


def create_model(client: Client, name: str, modelfile: Modelfile, path: Path) -> None:
    def fault(instruction: str, message: object, index: int = -1) -> PunaError:
        return PunaError(f"{path}: line {modelfile.lines[instruction][index]}: {message}")

    if modelfile.adapters:
        raise fault(
            "ADAPTER", f"ADAPTER {modelfile.adapters[0]}: Puna does not support this yet", 0
        )
    for key, value in modelfile.parameters.items():
        try:
            merge_options({}, {key: value})
        except BadRequestError as error:
            raise fault(f"PARAMETER {key}", str(error).removeprefix("options.")) from None
    base, files = "", {}
    for index, source in enumerate(modelfile.sources):
        try:
            if file := _local_file(source, path.parent, may_be_a_name=len(modelfile.sources) == 1):
                files[file.name if file.name not in files else str(file)] = client.upload(file)
            else:
                base = source
        except PunaError as error:
            raise fault("FROM", error, index) from None
    try:
        client.call(
            "/api/create",
            model=name,
            files=files,
            template=modelfile.template,
            system=modelfile.system,
            license=modelfile.licenses,
            parameters=modelfile.parameters,
            messages=[{"role": each.role, "content": each.content} for each in modelfile.messages],
            renderer=modelfile.renderer,
            parser=modelfile.parser,
            requires=modelfile.requires,
            stream=False,
            **{"from": base},
        )
    except PunaError as error:
        # The server's errors start with the field at fault.
        field, _, message = str(error).partition(": ")
        instruction = {"template": "TEMPLATE", "from": "FROM", "files": "FROM"}.get(field)
        raise (fault(instruction, message) if instruction else error) from None


def _local_file(source: str, folder: Path, *, may_be_a_name: bool) -> Path | None:
    """The GGUF that a FROM means, or None if it means a model."""
    path = folder / (Path(source).expanduser() if source.startswith("~/") else source)
    if path.is_dir():
        found = [file for file in path.iterdir() if file.suffix.lower() == ".gguf"]
        if len(found) == 1:
            return found[0]
        raise PunaError(f"the folder {path} must hold one GGUF file, but has {len(found)}")
    if path.is_file():
        return path
    if not may_be_a_name or source.startswith((".", "/", "~")) or source.lower().endswith(".gguf"):
        raise PunaError(f"the file {path} was not found")
    return None
