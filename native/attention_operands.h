// The tensors of one call of flash attention, as both of our kernels read them.
#pragma once

#include <algorithm>
#include <cmath>

#include "ggml-impl.h"
#include "lanes.h"

namespace {

constexpr int TILE = 32;  // rows of the cache; one head's part of them stays in the fastest cache
constexpr ggml_fp16_t MASKED = 0xfc00;  // minus infinity

char * at(const ggml_tensor * tensor, int64_t i1, int64_t i2, int64_t i3) {
    const size_t * stride = tensor->nb;
    return static_cast<char *>(tensor->data) + i1 * stride[1] + i2 * stride[2] + i3 * stride[3];
}

// A slice is one sequence's tokens. A column of its mask stands for a row of the cache: the one
// that the slice's list names, or without lists the one of the same number.
struct Operands {
    const ggml_tensor *result, *q, *k, *v, *mask, *sinks, *row_lists;
    const int key_size, value_size, tokens, heads, group, slices, column_count;
    const float scale, cap;

    explicit Operands(const ggml_tensor * result) :
        result(result), q(result->src[0]), k(result->src[1]), v(result->src[2]),
        mask(result->src[3]), sinks(result->src[4]), row_lists(result->src[5]),
        key_size(k->ne[0]), value_size(v->ne[0]), tokens(q->ne[1]), heads(q->ne[2]),
        group(heads / k->ne[2]), slices(q->ne[3]),
        column_count(row_lists ? row_lists->ne[0] : k->ne[1]),
        scale(ggml_get_op_params_f32(result, 0)), cap(ggml_get_op_params_f32(result, 2)) {}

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

    // A sink takes a share of the weight and adds no value.
    float sink(int head) const {
        return sinks ? static_cast<const float *>(sinks->data)[head] : -INFINITY;
    }

    template <class Vector>
    Vector capped(Vector scores) const {
        // cap * tanh(scores / cap)
        return cap == 0 ? scores : cap - 2 * cap / (exponential(scores * (2 / cap)) + 1.0f);
    }

    // Of a tile and the next one, from `left` columns. The last row is repeated to fill them.
    void list_rows(int (&rows)[2 * TILE], int slice, const int * columns, int left) const {
        const auto list = reinterpret_cast<int *>(row_lists ? at(row_lists, slice, 0, 0) : nullptr);
        for (int i = 0; i < 2 * TILE; ++i) {
            const int column = columns[std::min(i, left - 1)];
            rows[i] = list ? list[column] : column;
        }
    }

    // One head's part of a tile, as floats. It also fetches the same part of the next tile.
    void widen(float * to, int row_step, int vector_step, const ggml_tensor * cache,
               const int * rows, int kv_head, int slice) const {
        const char * base = at(cache, 0, kv_head, slice / (slices / cache->ne[3]));
        const size_t stride = cache->nb[1];
        const int size = cache->ne[0];
        for (int i = 0; i < TILE; ++i, to += row_step) {
            const char *row = base + rows[i] * stride, *later = base + rows[TILE + i] * stride;
            for (size_t offset = 0; offset < size * sizeof(ggml_fp16_t); offset += CACHE_LINE) {
                _mm_prefetch(later + offset, _MM_HINT_T1);
            }
            for (int d = 0; d < size; d += LANES) {
                store(to + d * vector_step, load_halves(row + d * sizeof(ggml_fp16_t)));
            }
        }
    }
};

}  // namespace
