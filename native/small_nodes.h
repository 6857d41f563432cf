// ggml's operations on a few thousand numbers, such as those between the products of one token.
//
// Sharing one costs more than it takes: a barrier, and its numbers' way from core to core. So each
// becomes a stage of one task, and the plan runs those that follow each other as one.
#pragma once

#include "binary-ops.h"
#include "ggml-cpu-impl.h"
#include "ops.h"
#include "plan.h"

namespace {
namespace small_nodes {

// None of these waits for other threads, and none rounds differently on one.
decltype(&ggml_compute_forward_add) function_of(ggml_op op) {
    switch (op) {
        case GGML_OP_ADD: return ggml_compute_forward_add;
        case GGML_OP_ARGSORT: return ggml_compute_forward_argsort;
        case GGML_OP_CLAMP: return ggml_compute_forward_clamp;
        case GGML_OP_CONT: return ggml_compute_forward_cont;
        case GGML_OP_DIV: return ggml_compute_forward_div;
        case GGML_OP_GET_ROWS: return ggml_compute_forward_get_rows;
        case GGML_OP_MUL: return ggml_compute_forward_mul;
        case GGML_OP_ROPE: return ggml_compute_forward_rope;
        case GGML_OP_SCALE: return ggml_compute_forward_scale;
        case GGML_OP_SET_ROWS: return ggml_compute_forward_set_rows;
        case GGML_OP_SOFT_MAX: return ggml_compute_forward_soft_max;
        case GGML_OP_SUM_ROWS: return ggml_compute_forward_sum_rows;
        case GGML_OP_UNARY: return ggml_compute_forward_unary;
        default: return nullptr;
    }
}

void add_to(Plan & plan, int place, const ggml_cplan & resources) {
    ggml_tensor * node = plan[place];
    const auto function = function_of(node->op);
    if (!function || node->src[0]->type != GGML_TYPE_F32) {
        return;
    }
    // ggml never shares a row, however long.
    const ggml_tensor * written = node->op == GGML_OP_SET_ROWS ? node->src[0] : node;
    if (ggml_nelements(written) > SMALLEST_TASK && ggml_nrows(written) > 1) {
        return;
    }
    plan.add(place, 1, [=, &resources](int) {
        ggml_compute_params params = {};
        params.nth = 1;
        params.wsize = resources.work_size;
        params.wdata = resources.work_data;
        function(&params, node);
    });
}

}  // namespace small_nodes
}  // namespace
