// The activations that ggml computes one number at a time: Gemma's and gpt-oss's gates, and the
// tangent that caps each of Gemma's logits. Its SiLU and SwiGLU have vectors already.
#pragma once

#include "plan.h"
#include "softmax.h"

namespace {
namespace activations {

inline Broad at_most(Broad x, float limit) { return x > limit ? splat(limit) : x; }  // NaN stays.

inline Broad sigmoid(Broad x) { return x < -80 ? Broad{} : 1 / (1 + exponential(-x)); }

inline Broad gelu(Broad x) {
    return x * sigmoid(x * fused(x * x, splat(0.0713548163f), splat(1.59576912f)));
}

// Near zero the difference would lose its digits, so there it is the Taylor series.
inline Broad tanh(Broad x) {
    const Broad square = x * x;
    Broad series = splat(-17.0f / 315);
    for (const float coefficient : { 2.0f / 15, -1.0f / 3, 1.0f }) {
        series = fused(series, square, splat(coefficient));
    }
    return square < 0.0625f ? x * series : 2 * sigmoid(2 * x) - 1;
}

// Has the result be `function` of the gates and the values, which are the gates again if the node
// is no GLU. A row's last numbers fill a vector too, so their bits do not depend on its length.
template <class Function>
void add(Plan & plan, int place, Function function) {
    const ggml_tensor *result = plan[place], *gates = result->src[0];
    const ggml_tensor * values = result->src[1] ? result->src[1] : gates;
    if (!has_float_rows(result) || !has_float_rows(gates) || !has_float_rows(values)) {
        return;
    }
    const int64_t size = result->ne[0], pieces = divided_up(size, SMALLEST_TASK);
    const bool has_halves = result->op == GGML_OP_GLU && !result->src[1];
    const bool is_swapped = has_halves && ggml_get_op_params_i32(result, 1);
    plan.add_each(place, ggml_nrows(result) * pieces, size / pieces, [=](int64_t piece) {
        const int64_t row = piece / pieces;
        const int64_t end = std::min(size, (piece % pieces + 1) * SMALLEST_TASK);
        const float * gate = row_at(gates, row) + (is_swapped ? size : 0);
        const float * value = row_at(values, row) + (has_halves && !is_swapped ? size : 0);
        float * to = row_at(result, row);
        int64_t i = piece % pieces * SMALLEST_TASK;
        for (; i + BROAD_LANES <= end; i += BROAD_LANES) {
            store(to + i, function(load_broad(gate + i), load_broad(value + i)));
        }
        if (const int left = end - i) {
            const Broad last = function(load_broad(gate + i, left), load_broad(value + i, left));
            std::memcpy(to + i, &last, left * sizeof(float));
        }
    });
}

template <Broad (*FUNCTION)(Broad)>
void add_ungated(Plan & plan, int place) {
    add(plan, place, [](Broad x, Broad) { return FUNCTION(x); });
}

void add_unary_to(Plan & plan, int place) {
    switch (ggml_get_unary_op(plan[place])) {
        case GGML_UNARY_OP_GELU: return add_ungated<gelu>(plan, place);
        case GGML_UNARY_OP_SIGMOID: return add_ungated<sigmoid>(plan, place);
        case GGML_UNARY_OP_TANH: return add_ungated<tanh>(plan, place);
        default: return;
    }
}

void add_glu_to(Plan & plan, int place) {
    const ggml_glu_op kind = ggml_get_glu_op(plan[place]);
    if (kind == GGML_GLU_OP_GEGLU) {
        add(plan, place, [](Broad gate, Broad value) { return gelu(gate) * value; });
    } else if (kind == GGML_GLU_OP_SWIGLU_OAI) {
        const float alpha = ggml_get_op_params_f32(plan[place], 2);
        const float limit = ggml_get_op_params_f32(plan[place], 3);
        add(plan, place, [=](Broad gate, Broad value) {
            gate = at_most(gate, limit);
            return gate * sigmoid(gate * alpha) * (1 - at_most(-at_most(value, limit), limit));
        });
    }
}

}  // namespace activations
}  // namespace
