// The sum of a token's experts, each times its weight from the router.
//
// llama.cpp has a node for the products, which ggml takes one number at a time, and one for each
// addition. Here they are one pass, with the same roundings in the same order.
#pragma once

#include <memory>

#include "lanes.h"
#include "plan.h"

namespace {
namespace expert_sum {

bool is_expert(const ggml_tensor * view, const ggml_tensor * products, int expert) {
    return view->op == GGML_OP_VIEW && view->src[0] == products &&
           view->data == at(products, expert) && view->nb[1] == products->nb[2] &&
           view->ne[0] == products->ne[0] && view->ne[1] == products->ne[2];
}

// Whether these nodes come next, and each adds one more expert to a sum that nothing else reads.
bool add_up(const Plan & plan, int place, const std::vector<int> & additions) {
    const ggml_tensor * products = plan[place];
    int expert = 0;
    for (const int next : additions) {
        const ggml_tensor * sum = plan[next];
        if (next != plan.next(place) || sum->op != GGML_OP_ADD ||
            !is_expert(sum->src[1], products, ++expert)) {
            return false;
        }
        if (expert == 1 ? !is_expert(sum->src[0], products, 0) :
                          sum->src[0] != plan[place] || plan.readers(place).size() != 1) {
            return false;
        }
        place = next;
    }
    return expert + 1 == products->ne[1];
}

bool overlap(const ggml_tensor * a, const ggml_tensor * b) {
    return at(a, 0) < at(b, 0) + ggml_nbytes(b) && at(b, 0) < at(a, 0) + ggml_nbytes(a);
}

// The node is a product.
void add_to(Plan & plan, int place) {
    const ggml_tensor *outputs = plan[place]->src[0], *weights = plan[place]->src[1];
    const int64_t size = outputs->ne[0], experts = outputs->ne[1], tokens = outputs->ne[2];
    if (!has_float_rows(outputs) || !has_float_rows(weights) || size % BROAD_LANES || experts < 2 ||
        outputs->ne[3] != 1 || weights->ne[0] != 1 || ggml_nrows(weights) != experts * tokens) {
        return;
    }
    const std::vector<int> additions = plan.readers(place);
    if (!add_up(plan, place, additions)) {
        return;
    }
    const ggml_tensor * result = plan[additions.back()];
    if (overlap(result, outputs)) {
        return;
    }
    // The sum may have been given the weights' memory, as llama.cpp no longer needs them by then.
    const auto kept = std::make_shared<std::vector<float>>(experts * tokens);
    plan.add_each(place, experts * tokens, 1, [=](int64_t i) { (*kept)[i] = *row_at(weights, i); });
    for (const int addition : additions) {
        plan.drop(addition);
    }
    plan.add_each(additions.back(), tokens, size * experts, [=](int64_t token) {
        const float *weight = &(*kept)[token * experts], *first = at<float>(outputs, 0, token);
        const int64_t stride = outputs->nb[1] / sizeof(float);
        float * to = at<float>(result, token);
        for (int64_t i = 0; i < size; i += BROAD_LANES) {
            Broad sum = load_broad(first + i) * weight[0];
            for (int expert = 1; expert < experts; ++expert) {
                sum += load_broad(first + expert * stride + i) * weight[expert];
            }
            store(to + i, sum);
        }
    });
}

}  // namespace expert_sum
}  // namespace
