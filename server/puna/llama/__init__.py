"""The only package that imports llama_cpp. The front process never imports it."""

import os
import sys

from puna.util.bundle import bundle_folder

# Any other copy of the bindings or of their libraries lacks our kernels, and may differ in its API.
sys.path.insert(0, str(bundle_folder()))
os.environ.pop("LLAMA_CPP_LIB_PATH", None)
os.environ.pop("MTMD_CPP_LIB", None)

# Without this, an abort inside llama.cpp first forks a debugger. It is read at import.
os.environ.setdefault("GGML_NO_BACKTRACE", "1")
# numpy does no matrix work here, and its BLAS would start a spinning thread for each core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
