// The RMS norm and its weights. ggml adds up the squares one at a time.
#pragma once

#include <cmath>

#include "lanes.h"
#include "plan.h"

namespace {
namespace norm {

inline void normalise(const float * from, const float * weights, float * to, int size,
                      float epsilon) {
    Broad squares = {};
    for (int i = 0; i < size; i += BROAD_LANES) {
        squares = fused(load_broad(from + i), load_broad(from + i), squares);
    }
    for (int half = BROAD_LANES / 2; half > 0; half /= 2) {
        for (int lane = 0; lane < half; ++lane) {
            squares[lane] += squares[lane + half];
        }
    }
    const float scale = 1 / std::sqrt(squares[0] / size + epsilon);
    for (int i = 0; i < size; i += BROAD_LANES) {
        const Broad normal = load_broad(from + i) * scale;
        store(to + i, weights ? normal * load_broad(weights + i) : normal);
    }
}

// The weights by which the next node multiplies the result in place, if it does.
const float * take_weights(Plan & plan, int place) {
    const int next = plan.next(place);
    if (next == plan.size || plan[next]->op != GGML_OP_MUL) {
        return nullptr;
    }
    const ggml_tensor *product = plan[next], *weights = product->src[1];
    if (product->src[0] != plan[place] || product->data != plan[place]->data ||
        !has_float_rows(weights) || !ggml_is_vector(weights) || weights->ne[0] != product->ne[0] ||
        weights->op != GGML_OP_NONE) {
        return nullptr;
    }
    plan.drop(next);
    return at<float>(weights, 0);
}

void add_to(Plan & plan, int place) {
    const ggml_tensor *result = plan[place], *inputs = result->src[0];
    const int size = result->ne[0];
    if (!has_float_rows(inputs) || !has_float_rows(result) || size % BROAD_LANES) {
        return;
    }
    const float *weights = take_weights(plan, place), epsilon = ggml_get_op_params_f32(result, 0);
    plan.add_each(place, ggml_nrows(result), size, [=](int64_t row) {
        normalise(row_at(inputs, row), weights, row_at(result, row), size, epsilon);
    });
}

}  // namespace norm
}  // namespace
