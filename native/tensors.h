// Where a tensor's rows are.
#pragma once

#include "ggml.h"

namespace {

template <class Element = char>
Element * at(const ggml_tensor * tensor, int64_t i1, int64_t i2 = 0, int64_t i3 = 0) {
    const size_t * stride = tensor->nb;
    return reinterpret_cast<Element *>(
        static_cast<char *>(tensor->data) + i1 * stride[1] + i2 * stride[2] + i3 * stride[3]);
}

// Rows are numbered through all three of the outer dimensions.
template <class Element = float>
Element * row_at(const ggml_tensor * tensor, uint32_t row) {
    const uint32_t height = tensor->ne[1], depth = tensor->ne[2];
    return at<Element>(tensor, row % height, row / height % depth, row / height / depth);
}

}  // namespace
