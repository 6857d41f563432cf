"""What a translation from Ollama's layout does to a file, as data that is made from its header.

`layout_edits` and `tower_edits` declare each family's edits, and `convert.translate_main` writes
the planned file. A plan tells the tensors whose bytes change from those that are only renamed.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from puna.errors import ModelFileError
from puna.gguf.header import Array, Header, Tensor, tensor_bytes

F32, F16, BF16, MXFP4 = 0, 1, 30, 39
EARLY_MXFP4 = 4
_TOWER_KEYS = ("vision.", "audio.", "mm.", "sam.")
_VISION_TENSORS = ("v.", "s.", "mm.")
_AUDIO_TENSORS = ("a.", "mm.a.")
_NOT_TEXT_TENSORS = (*_VISION_TENSORS, *_AUDIO_TENSORS, "mtp.", "model.vision_tower.")
_MAX_SIZE = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Kept:
    """A value copied from the source file. An array is cut to at most `length` items."""

    key: str
    length: int | None = None


Value = Kept | bool | int | float | str | bytes | tuple[int, ...] | tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Selection:
    """Cuts a tensor into runs of `run` values, and takes the `picks` from every `period` runs."""

    run: int
    period: int
    picks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class OutputTensor:
    """A tensor of the new file: its sources one after another, or a selection from them."""

    sources: tuple[Tensor, ...]
    name: str
    shape: tuple[int, ...]
    kind: int
    selection: Selection | None = None

    @classmethod
    def of(cls, source: Tensor) -> "OutputTensor":
        return cls((source,), source.name, source.shape, source.kind)

    @property
    def size(self) -> int:
        return tensor_bytes(self.shape, self.kind)

    @property
    def is_unchanged(self) -> bool:
        """Whether its bytes stand in the source file as they are, at its source's offset."""
        return [source.kind for source in self.sources] == [self.kind] and not self.selection


@dataclass(slots=True)
class TranslationPlan:
    """The new file's keys and tensors. Its methods read the source, or say what that lacks."""

    source: Header
    metadata: dict[str, Value]
    tensors: list[OutputTensor]

    def full_key(self, key: str) -> str:
        """Keys are written without the source's architecture, which this puts in front."""
        is_full = key.startswith(("general.", "tokenizer.", "clip."))
        return key if is_full else f"{self.source.architecture}.{key}"

    def value(self, key: str) -> Any:
        return self.source.metadata.get(self.full_key(key))

    def size(self, key: str, default: int = 0) -> int:
        size = self.source.integer(self.full_key(key), 0) or default
        if not 0 < size <= _MAX_SIZE:
            raise ModelFileError(f"its header has no valid {self.full_key(key)}")
        return size

    def number(self, key: str, default: float) -> float:
        value = self.value(key)
        return value if isinstance(value, float) else default

    def integers(self, key: str) -> tuple[int, ...]:
        """Returns an array of integers or booleans. A missing one is empty."""
        items = tuple(self.source.items(self.full_key(key)))
        if not all(isinstance(item, int) and abs(item) <= _MAX_SIZE for item in items):
            raise ModelFileError(f"its header has no valid {self.full_key(key)}")
        return items

    def find(self, ending: str, dimensions: int = 2) -> OutputTensor:
        """Returns the first planned tensor whose name ends in these whole words."""
        for tensor in self.tensors:
            if f".{tensor.name}".endswith(f".{ending}") and len(tensor.shape) >= dimensions:
                if not all(0 < size <= _MAX_SIZE for size in tensor.shape):
                    raise ModelFileError(f"its tensor {tensor.name} has the shape {tensor.shape}")
                return tensor
        raise ModelFileError(f"it has no matrix {ending}")

    def rows(self, name: str, start: int, count: int) -> OutputTensor:
        """Returns some rows of one of the source's matrices."""
        whole = self.source.tensor(name)
        if not (whole and len(whole.shape) == 2 and start + count <= whole.shape[1]):
            raise ModelFileError(f"it has no matrix {name} with {start + count} rows")
        offset = whole.offset + tensor_bytes((whole.shape[0], start), whole.kind)
        return OutputTensor.of(replace(whole, shape=(whole.shape[0], count), offset=offset))

    def swap(self, old: list[OutputTensor], *new: OutputTensor) -> None:
        names = {tensor.name for tensor in old}
        self.tensors = [*(tensor for tensor in self.tensors if tensor.name not in names), *new]

    def join(self, parts: tuple[str, ...], whole: str) -> None:
        """Stacks the rows of the tensors whose names differ only in these parts, in each layer."""
        by_name = {tensor.name: tensor for tensor in self.tensors}
        for first in [tensor for tensor in self.tensors if parts[0] in tensor.name]:
            names = [first.name.replace(parts[0], part) for part in parts]
            group = [by_name[name] for name in names if name in by_name]
            if not first.shape or [each.shape for each in group] != [first.shape] * len(parts):
                raise ModelFileError(f"its tensors {', '.join(names)} do not have one shape")
            # Ollama may have quantised the parts differently, and one tensor has one type.
            kind = first.kind if all(each.kind == first.kind for each in group) else F16
            sources = tuple(source for each in group for source in each.sources)
            shape = (*first.shape[:-1], first.shape[-1] * len(parts))
            self.swap(group, OutputTensor(sources, names[0].replace(parts[0], whole), shape, kind))


Rule = Value | Callable[[TranslationPlan], Value | None] | None


def copied(key: str, default: Value | None = None) -> Rule:
    """The value of one of the source's keys. Ollama writes an empty array for one that it lacks."""

    def value(plan: TranslationPlan) -> Value | None:
        found = plan.value(key)
        is_missing = found is None or (isinstance(found, Array) and not found.length)
        return default if is_missing else Kept(plan.full_key(key))

    return value


def dimension(tensor: str, axis: int) -> Rule:
    """A size that is read from a tensor's shape, under its new name. Axis 0 is a row's length."""
    return lambda plan: plan.find(tensor).shape[axis]


@dataclass(frozen=True, slots=True, kw_only=True)
class Translation:
    """The edits that make a family's text model, in the order in which they are applied."""

    version: int = 1  # Raise this whenever the output changes, so that cached ones are made again.
    # llama.cpp computes only with these values of these keys, so a file with others is refused.
    requires: Mapping[str, int | float] = field(default_factory=dict)
    hidden: tuple[str, ...] = _NOT_TEXT_TENSORS  # Tensors whose names start so are left out.
    # These replace parts of tensors' names. "^" stands for a name's start, and "$" for its end.
    names: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Rule] = field(default_factory=dict)  # These fill in missing keys.
    keys: Mapping[str, Rule] = field(default_factory=dict)  # None removes a key.
    steps: tuple[Callable[[TranslationPlan], None], ...] = ()  # These do all that needs code.
    architecture: str | Callable[[Header], str] = ""  # It is set if llama.cpp's name differs.
    projector: "Tower | None" = None

    def plan(self, header: Header) -> TranslationPlan:
        if header.integer("split.count", 1) > 1:
            raise ModelFileError("it is split into parts")
        plan = self._start(header)
        for key, wanted in self.requires.items():
            if plan.value(key) not in (None, wanted):
                raise ModelFileError(f"llama.cpp can only compute it with {key} = {wanted}")
        plan.tensors = [replace(each, name=self._rename(each.name)) for each in plan.tensors]
        missing = {k: v for k, v in self.defaults.items() if plan.full_key(k) not in plan.metadata}
        _apply(plan, {**missing, **self.keys})
        for step in self.steps:
            step(plan)
        self._finish(plan)
        return plan

    def architecture_of(self, header: Header) -> str:
        if callable(self.architecture):
            return self.architecture(header)
        return self.architecture or header.architecture

    def _rename(self, name: str) -> str:
        marked = f"^{name}$"
        for old, new in self.names.items():
            marked = marked.replace(old, new)
        return marked.removeprefix("^").removesuffix("$")

    def _start(self, header: Header) -> TranslationPlan:
        towers = (f"{header.architecture}.{key}" for key in _TOWER_KEYS if self.hidden)
        dropped = ("general.alignment", *towers)
        keys = (key for key in header.metadata if not key.startswith(dropped))
        tensors = (each for each in header.tensors if not each.name.startswith(self.hidden))
        return TranslationPlan(
            header, {key: Kept(key) for key in keys}, list(map(OutputTensor.of, tensors))
        )

    def _finish(self, plan: TranslationPlan) -> None:
        old, new = plan.source.architecture, self.architecture_of(plan.source)
        plan.metadata = {
            new + key.removeprefix(old) if key.startswith(f"{old}.") else key: value
            for key, value in plan.metadata.items()
        } | {"general.architecture": new}


@dataclass(frozen=True, slots=True, kw_only=True)
class Tower(Translation):
    """The edits that make a projector from the vision tensors among a family's weights."""

    projector_type: str
    _COMMON_KEYS: ClassVar[Mapping[str, Rule]] = {
        "general.architecture": "clip",
        "clip.has_vision_encoder": True,
        "clip.vision.block_count": lambda plan: plan.size("vision.block_count"),
        "clip.vision.embedding_length": lambda plan: plan.size("vision.embedding_length"),
        "clip.vision.patch_size": lambda plan: plan.size("vision.patch_size"),
        "clip.vision.projection_dim": lambda plan: plan.size("embedding_length"),
        "clip.vision.attention.head_count": copied("vision.attention.head_count"),
        "clip.vision.attention.layer_norm_epsilon": copied(
            "vision.attention.layer_norm_epsilon", 1e-6
        ),
        "clip.vision.feed_forward_length": copied("vision.feed_forward_length"),
        "clip.vision.image_size": copied("vision.image_size"),
        "clip.vision.image_mean": (0.5, 0.5, 0.5),
        "clip.vision.image_std": (0.5, 0.5, 0.5),
    }

    def _start(self, header: Header) -> TranslationPlan:
        tensors = [
            OutputTensor.of(each)
            for each in header.tensors
            if each.name.startswith(_VISION_TENSORS) and not each.name.startswith(_AUDIO_TENSORS)
        ]
        plan = TranslationPlan(header, {"clip.projector_type": self.projector_type}, tensors)
        _apply(plan, self._COMMON_KEYS)
        return plan

    def _finish(self, plan: TranslationPlan) -> None:
        plan.find("v.patch_embd.weight")  # This refuses a file that has a tower's keys only.
        # llama.cpp adds and convolves with these tensors, which it can do only in F32.
        plan.tensors = [
            replace(each, kind=F32)
            if "_embd" in each.name or each.shape[:1] == (math.prod(each.shape),)
            else each
            for each in plan.tensors
        ]


def _apply(plan: TranslationPlan, rules: Mapping[str, Rule]) -> None:
    for key, rule in rules.items():
        value = rule(plan) if callable(rule) else rule
        if value is None:
            plan.metadata.pop(plan.full_key(key), None)
        else:
            plan.metadata[plan.full_key(key)] = value
