// The tensors of one call of flash attention, as both of our kernels read them.
#pragma once

#include <algorithm>
#include <cmath>

#include "bands.h"
#include "cached_head.h"
#include "plan.h"
#include "softmax.h"

namespace {

constexpr ggml_fp16_t MASKED = 0xfc00;  // minus infinity
constexpr int FEWEST_PROMPT_TOKENS = BAND * 3 / 4;  // below which too many lanes would be idle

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
        return q->type == GGML_TYPE_F32 && CachedHead::covers(k) && CachedHead::covers(v) &&
               k->ne[2] == v->ne[2] && k->ne[3] == v->ne[3] && is_mask_covered && !has_alibi;
    }

    const float * query(int slice, int token, int head) const {
        return at<float>(q, token, head, slice);
    }

    const ggml_fp16_t * mask_row(int slice, int token) const {
        return at<ggml_fp16_t>(mask, token, 0, slice % mask->ne[3]);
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
        return at<float>(result, head, token, slice);
    }

    // The rows of `left` columns. The last is repeated until there are `count`.
    void list_rows(int * rows, int count, int slice, const int * columns, int left) const {
        const int * list = row_lists ? at<int>(row_lists, slice) : nullptr;
        for (int i = 0; i < count; ++i) {
            const int column = columns[std::min(i, left - 1)];
            rows[i] = list ? list[column] : column;
        }
    }

    CachedHead head_of(const ggml_tensor * cache, int kv_head, int slice) const {
        const char * first = at(cache, 0, kv_head, slice / (slices / cache->ne[3]));
        return { first, cache->nb[1], int(cache->ne[0]), cache->type };
    }
};

}  // namespace
