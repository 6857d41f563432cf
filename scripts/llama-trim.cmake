# Included into llama.cpp's build. The bindings force its `common` library on and ignore
# -DLLAMA_BUILD_COMMON=OFF; it is C++ that ctypes cannot reach, and 40% of the compile time.
set(LLAMA_BUILD_COMMON OFF)
