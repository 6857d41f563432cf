"""Builds llama.cpp as `make install` does, but for any recent processor of this kind.

python3 -m scripts.portable_wheel FOLDER [CMAKE_ARGUMENT ...]
"""

import platform
import sys
from pathlib import Path

from scripts.install import compile_llama, make_venv, pinned_llama

# Each is named: GGML_NATIVE=OFF alone gives no vector instructions if SOURCE_DATE_EPOCH is set.
_VECTOR_FLAGS = {
    "x86_64": [f"-DGGML_{name}=ON" for name in ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")],
    "aarch64": ["-DGGML_CPU_ARM_ARCH=armv8.2-a+dotprod+fp16"],
}


def main(folder: str, *arguments: str) -> None:
    # The caller's come last, where they outrank these.
    flags = ["-DGGML_NATIVE=OFF", *_VECTOR_FLAGS.get(platform.machine(), []), *arguments]
    make_venv()
    compile_llama(pinned_llama(), " ".join(flags), Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
