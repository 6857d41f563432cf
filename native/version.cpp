// Tells Puna which kernels this build has, since snapshots that others computed are of no use.

#include "ggml-backend.h"

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && !defined(_MSC_VER)
extern "C" {
GGML_BACKEND_API const char * puna_kernels_version();
}

const char * puna_kernels_version() { return PUNA_KERNELS_VERSION; }
#endif
