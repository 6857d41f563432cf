#pragma once

// With AVX-512, ggml's own kernel has vectors twice as wide as this one's.
#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && !defined(__AVX512F__) && \
    !defined(_MSC_VER)
#define PUNA_HAS_HALF_MATMUL

#include "ggml.h"

struct HalfProduct {
    const ggml_fp16_t * weights;
    const float * inputs;
    float * outputs;
    int64_t rows, tokens, columns, weight_stride, input_stride, output_stride;

    // One thread's share. False, with nothing done, for a shape that it does not cover.
    bool compute(int thread, int threads) const;
};

#endif
