"""The precisions that a checkpoint can be stored in, by the names that tags and `quantize` use."""

import math
from dataclasses import dataclass

from gguf import GGMLQuantizationType as TensorType
from gguf import LlamaFileType

from puna.errors import BadRequestError


@dataclass(frozen=True, slots=True)
class FileType:
    name: str
    code: LlamaFileType
    bits_per_weight: float  # This only plans disk space, so mixed types round it up.
    matrix_type: TensorType | None = None

    @property
    def is_mixed(self) -> bool:
        """Whether llama.cpp's quantiser chooses a type for each matrix, in a second pass."""
        return self.matrix_type is None

    @property
    def outline_type(self) -> TensorType:
        """The one type that stands for a mixed type's choices in an estimate, which errs high."""
        if self.matrix_type is not None:
            return self.matrix_type
        types = {8.5: TensorType.Q8_0, 7: TensorType.Q5_1, 6.5: TensorType.Q5_0}
        return types.get(self.bits_per_weight, TensorType.Q4_1)

    def bytes_for(self, weight_count: int) -> int:
        return math.ceil(weight_count * self.bits_per_weight / 8)


FILE_TYPES = {
    file_type.name: file_type
    for file_type in (
        FileType("F32", LlamaFileType.ALL_F32, 32, TensorType.F32),
        FileType("F16", LlamaFileType.MOSTLY_F16, 16, TensorType.F16),
        FileType("BF16", LlamaFileType.MOSTLY_BF16, 16, TensorType.BF16),
        FileType("Q8_0", LlamaFileType.MOSTLY_Q8_0, 8.5, TensorType.Q8_0),
        FileType("Q6_K", LlamaFileType.MOSTLY_Q6_K, 8.5),
        FileType("Q5_K_M", LlamaFileType.MOSTLY_Q5_K_M, 7),
        FileType("Q5_K_S", LlamaFileType.MOSTLY_Q5_K_S, 7),
        FileType("Q5_1", LlamaFileType.MOSTLY_Q5_1, 7),
        FileType("Q5_0", LlamaFileType.MOSTLY_Q5_0, 7),
        FileType("Q4_K_M", LlamaFileType.MOSTLY_Q4_K_M, 6.5),
        FileType("Q4_K_S", LlamaFileType.MOSTLY_Q4_K_S, 6.5),
        FileType("Q4_1", LlamaFileType.MOSTLY_Q4_1, 6),
        FileType("Q4_0", LlamaFileType.MOSTLY_Q4_0, 6),
        FileType("IQ4_NL", LlamaFileType.MOSTLY_IQ4_NL, 6),
        FileType("IQ4_XS", LlamaFileType.MOSTLY_IQ4_XS, 6),
        FileType("Q3_K_L", LlamaFileType.MOSTLY_Q3_K_L, 6),
        FileType("Q3_K_M", LlamaFileType.MOSTLY_Q3_K_M, 6),
        FileType("Q3_K_S", LlamaFileType.MOSTLY_Q3_K_S, 5.5),
        FileType("IQ3_M", LlamaFileType.MOSTLY_IQ3_M, 5.5),
        FileType("IQ3_S", LlamaFileType.MOSTLY_IQ3_S, 5.5),
        FileType("Q2_K", LlamaFileType.MOSTLY_Q2_K, 5.5),
    )
}
_LATEST = "Q8_0"
_ALIASES = {"FP32": "F32", "FP16": "F16", "Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


def file_type_for(tag: str) -> FileType:
    if file_type := _find(_LATEST if tag.lower() == "latest" else tag):
        return file_type
    raise BadRequestError(
        f"unknown tag {tag!r}: use latest (which is {_LATEST}) or one of {', '.join(FILE_TYPES)}"
    )


def quantization_named(name: str) -> FileType:
    if file_type := _find(name):
        return file_type
    raise BadRequestError(
        f"quantize: unsupported quantization type {name[:100]!r}: "
        f"use one of {', '.join(FILE_TYPES)}"
    )


def _find(name: str) -> FileType | None:
    return FILE_TYPES.get(_ALIASES.get(name.upper(), name.upper()))
