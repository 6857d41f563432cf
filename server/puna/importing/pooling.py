"""How a checkpoint's tokens become one vector, from the files of sentence-transformers."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from gguf import GGUFWriter, PoolingType
from pydantic import BaseModel, ConfigDict

from puna.errors import ModelFileError
from puna.importing.config import CONFIG_FILE, ModelConfig
from puna.importing.encoders import EncoderConfig
from puna.importing.files import LOST_SUBFOLDERS, WAY_OUT, read_json

MODULES_FILE = "modules.json"
POOLING_FILE = f"1_Pooling/{CONFIG_FILE}"

_FLAG = "pooling_mode_"
_MODES = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


class _Step(BaseModel):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


class _Settings(BaseModel):
    model_config = ConfigDict(extra="allow")
    pooling_mode: str | list[str] = []  # older files have a flag for each mode instead

    @property
    def modes(self) -> list[str]:
        flags = (key for key, is_on in (self.model_extra or {}).items() if is_on is True)
        flagged = [key.removeprefix(_FLAG) for key in flags if key.startswith(_FLAG)]
        named = self.pooling_mode
        return ([named] if isinstance(named, str) else named) or flagged


@dataclass(frozen=True, slots=True)
class Pooling:
    type: PoolingType
    normalises: bool = False
    is_assumed: bool = False

    def write(self, writer: GGUFWriter) -> None:
        writer.add_pooling_type(self.type)
        writer.add_bool(f"{writer.arch}.normalize_embeddings", self.normalises)  # Ollama's key


def read_pooling(folder: Path, config: ModelConfig | EncoderConfig) -> Pooling | None:
    """None for a model that generates."""
    is_encoder = isinstance(config, EncoderConfig)
    if isinstance(config, EncoderConfig) and config.architecture.head:
        return Pooling(PoolingType.RANK)
    if not (folder / MODULES_FILE).exists():
        if is_encoder:
            return Pooling(PoolingType.MEAN, is_assumed=True)
        has_no_head = config.class_name.endswith("Model")
        return Pooling(PoolingType.LAST, is_assumed=True) if has_no_head else None
    steps = read_json(folder / MODULES_FILE, list[_Step])
    kinds = [step.kind for step in steps]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise _unsupported(MODULES_FILE, f"the steps {', '.join(kinds) or '(none)'}")
    if PurePosixPath(steps[1].path, CONFIG_FILE) != PurePosixPath(POOLING_FILE):
        raise _unsupported(MODULES_FILE, f"pooling settings that are not in {POOLING_FILE}")
    if not (folder / POOLING_FILE).exists():
        raise ModelFileError(
            f"the checkpoint has no {POOLING_FILE}, which {MODULES_FILE} lists; {LOST_SUBFOLDERS}"
        )
    modes = read_json(folder / POOLING_FILE, _Settings).modes
    if len(modes) != 1 or modes[0] not in _MODES:
        raise _unsupported(POOLING_FILE, f"pooling by {' and '.join(modes) or 'no mode'}")
    return Pooling(_MODES[modes[0]], normalises="Normalize" in kinds)


def _unsupported(file: str, feature: str) -> ModelFileError:
    return ModelFileError(f"{file} asks for {feature}, which is not supported: {WAY_OUT}")
