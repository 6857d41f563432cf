// One thread's share of a matrix product, as both of our kernels read it.
#pragma once

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"
#include "lanes.h"

namespace {

// The strides of weights and inputs are in blocks, of 32 values and a scale.
struct Product {
    const void * weights;
    const block_q8_0 * inputs;
    float * outputs;
    int64_t first_row, end_row, tokens, blocks, weight_stride, input_stride, output_stride;

    template <class Block>
    const Block * row(int64_t index) const {
        return static_cast<const Block *>(weights) + index * weight_stride;
    }

    const block_q8_0 * input(int64_t token) const { return inputs + token * input_stride; }

    float * output(int64_t token) const { return outputs + token * output_stride; }
};

__m256i bytes_of(const block_q8_0 & block) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i *>(block.qs));
}

}  // namespace
