// A matrix product, as our kernels read it.
#pragma once

#include <utility>

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"
#include "ggml-cpu-impl.h"
#include "lanes.h"

namespace {

// A block is 32 quantised values and their scale, or one float. Strides are in blocks.
template <class Weight, class Input>
struct Product {
    const void *weights, *inputs;
    void * outputs;
    int64_t rows, tokens, blocks, weight_stride, input_stride, output_stride;

    const Weight * row(int64_t index) const {
        return static_cast<const Weight *>(weights) + index * weight_stride;
    }

    const Input * input(int64_t token) const {
        return static_cast<const Input *>(inputs) + token * input_stride;
    }

    float * output(int64_t token) const {
        return static_cast<float *>(outputs) + token * output_stride;
    }

    // This thread's first row and the one after its last, in steps that divide the rows.
    std::pair<int64_t, int64_t> share(const ggml_compute_params * params, int step) const {
        const auto start = [&](int thread) { return rows / step * thread / params->nth * step; };
        return { start(params->ith), start(params->ith + 1) };
    }
};

__m256i bytes_of(const block_q8_0 & block) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i *>(block.qs));
}

}  // namespace
