// The tensors of one call of flash attention, as both of our kernels read them.
#pragma once

#include <algorithm>
#include <cmath>

#include "ggml-impl.h"
#include "softmax.h"

namespace {

constexpr ggml_fp16_t MASKED = 0xfc00;  // minus infinity

char * at(const ggml_tensor * tensor, int64_t i1, int64_t i2, int64_t i3) {
    const size_t * stride = tensor->nb;
    return static_cast<char *>(tensor->data) + i1 * stride[1] + i2 * stride[2] + i3 * stride[3];
}

// One head's keys or values.
struct CachedHead {
    const char * first;
    size_t stride;
    int size;

    const ggml_fp16_t * row(int index) const {
        return reinterpret_cast<const ggml_fp16_t *>(first + index * stride);
    }

    void fetch(int index) const {
        for (int d = 0; d < size; d += CACHE_LINE / sizeof(ggml_fp16_t)) {
            _mm_prefetch(reinterpret_cast<const char *>(row(index) + d), _MM_HINT_T1);
        }
    }
};

// A slice is one sequence's tokens. A column of its mask stands for a row of the cache: the one
// that the slice's list names, or without lists the one of the same number.
struct Operands {
    const ggml_tensor *result, *q, *k, *v, *mask, *sinks, *row_lists;
    const int key_size, value_size, tokens, heads, group, slices, column_count;
    const float scale, cap;  // for scores in base 2

    explicit Operands(const ggml_tensor * result) :
        result(result), q(result->src[0]), k(result->src[1]), v(result->src[2]),
        mask(result->src[3]), sinks(result->src[4]), row_lists(result->src[5]),
        key_size(k->ne[0]), value_size(v->ne[0]), tokens(q->ne[1]), heads(q->ne[2]),
        group(heads / k->ne[2]), slices(q->ne[3]),
        column_count(row_lists ? row_lists->ne[0] : k->ne[1]),
        scale(ggml_get_op_params_f32(result, 0) * LOG2_E),
        cap(ggml_get_op_params_f32(result, 2) * LOG2_E) {}

    bool is_covered() const {
        const bool has_alibi = ggml_get_op_params_f32(result, 1) > 0;
        const bool is_mask_covered =
            mask ? mask->ne[2] == 1 && mask->type == GGML_TYPE_F16 : !row_lists;
        return q->type == GGML_TYPE_F32 && k->type == GGML_TYPE_F16 && v->type == GGML_TYPE_F16 &&
               key_size % LANES == 0 && value_size % LANES == 0 && k->ne[2] == v->ne[2] &&
               k->ne[3] == v->ne[3] && is_mask_covered && !has_alibi;
    }

    const float * query(int slice, int token, int head) const {
        return reinterpret_cast<const float *>(at(q, token, head, slice));
    }

    const ggml_fp16_t * mask_row(int slice, int token) const {
        return reinterpret_cast<const ggml_fp16_t *>(at(mask, token, 0, slice % mask->ne[3]));
    }

    Softmax first_softmax(int head) const {
        const auto sink = sinks ? static_cast<const float *>(sinks->data)[head] : -INFINITY;
        return Softmax::starting_with(sink * LOG2_E);
    }

    // From products of keys and scaled queries, and the mask's values.
    Broad scores_of(Broad products, Broad biases) const {
        return fused(biases, splat(LOG2_E), capped(products, cap));
    }

    float * output(int slice, int token, int head) const {
        return reinterpret_cast<float *>(at(result, head, token, slice));
    }

    // The rows of `left` columns. The last is repeated to fill the array.
    template <int COUNT>
    void list_rows(int (&rows)[COUNT], int slice, const int * columns, int left) const {
        const auto list = reinterpret_cast<int *>(row_lists ? at(row_lists, slice, 0, 0) : nullptr);
        for (int i = 0; i < COUNT; ++i) {
            const int column = columns[std::min(i, left - 1)];
            rows[i] = list ? list[column] : column;
        }
    }

    CachedHead head_of(const ggml_tensor * cache, int kv_head, int slice) const {
        const char * first = at(cache, 0, kv_head, slice / (slices / cache->ne[3]));
        return { first, cache->nb[1], int(cache->ne[0]) };
    }
};

}  // namespace
