"""The only package that imports llama_cpp. The front process never imports it."""

import os

# Without this, an abort inside llama.cpp first forks a debugger. It is read at import.
os.environ.setdefault("GGML_NO_BACKTRACE", "1")
# numpy does no matrix work here, and its BLAS would start a spinning thread for each core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
