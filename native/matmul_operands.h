// A matrix product, as our kernels read it.
#pragma once

#include "ggml-cpu-impl.h"
#include "ggml-impl.h"

namespace {

// A block is some quantised weights and their scale, or one float. Strides are in bytes.
template <class Block>
struct Product {
    const char *weights, *inputs;
    char * outputs;
    int64_t rows, tokens, blocks;
    size_t weight_stride, input_stride, output_stride;

    const Block * row(int64_t index) const {
        return reinterpret_cast<const Block *>(weights + index * weight_stride);
    }

    const float * input(int64_t token) const {
        return reinterpret_cast<const float *>(inputs + token * input_stride);
    }

    float * output(int64_t token) const {
        return reinterpret_cast<float *>(outputs + token * output_stride);
    }

    // Of `size` rows each. The last may overlap the one before it, and writes the same bits there.
    int64_t count_bands(int size) const { return (rows + size - 1) / size; }
    int64_t first_row(int64_t band, int size) const { return MIN(band * size, rows - size); }
};

// Calls `run` with each product of the operation: one, or one for each slice of its inputs.
template <class Block, class Run>
void for_each_product(const ggml_compute_params * params, const ggml_tensor * result, Run run) {
    const ggml_tensor *weights = result->src[0], *inputs = result->src[1];
    // Recurrent layers have a slice for each sequence. Joined, these read the weights only once.
    const bool is_joined = weights->ne[2] == 1 && ggml_is_contiguous(result) &&
                           inputs->nb[2] == inputs->ne[1] * inputs->nb[1];
    const int64_t slices = is_joined ? 1 : result->ne[2];
    const int64_t tokens = inputs->ne[1] * inputs->ne[2] / slices;
    const int64_t blocks = weights->ne[0] / ggml_blck_size(weights->type);
    for (int64_t i3 = 0; i3 < result->ne[3]; ++i3) {
        for (int64_t i2 = 0; i2 < slices; ++i2) {
            const auto slice_of = [&](const ggml_tensor * tensor) {
                return static_cast<char *>(tensor->data) +
                       i2 / (result->ne[2] / tensor->ne[2]) * tensor->nb[2] +
                       i3 / (result->ne[3] / tensor->ne[3]) * tensor->nb[3];
            };
            if (i2 > 0 || i3 > 0) {
                ggml_barrier(params->threadpool);  // The work space is used again.
            }
            run(Product<Block>{
                slice_of(weights), slice_of(inputs), slice_of(result), weights->ne[1],
                tokens, blocks, weights->nb[1], inputs->nb[1], result->nb[1] });
        }
    }
}

}  // namespace
