// Runs a graph with our kernels in the place of ggml's, on x86 with AVX2. Matrix products have a
// way in of their own, in matmul.cpp. What no kernel covers stays in the graph as it is.
//
// Whether a kernel applies depends on the model and never on the batch, unless both ways give the
// same bits.

#include "ggml-cpu.h"
#include "ggml-impl.h"

extern "C" decltype(ggml_graph_compute) puna_graph_compute;

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && !defined(_MSC_VER)
#define PUNA_HAS_STAGES
#include "activations.h"
#include "convolution.h"
#include "delta_rule.h"
#include "expert_sum.h"
#include "norm.h"
#include "prompt_attention.h"
#include "reply_attention.h"
#include "small_nodes.h"

static void add_attention(Plan & plan, int place) {
    const Operands operands(plan[place]);
    if (!operands.is_covered()) {
        return;
    }
    if (operands.mask && operands.tokens < FEWEST_PROMPT_TOKENS) {
        return reply::Attention(plan[place]).add_to(plan, place);
    }
    prompt::Attention(plan[place]).add_to(plan, place);
}

static void add_kernel(Plan & plan, int place) {
    switch (plan[place]->op) {
        case GGML_OP_CONCAT: return convolution::add_to(plan, place);
        case GGML_OP_FLASH_ATTN_EXT: return add_attention(plan, place);
        case GGML_OP_GATED_DELTA_NET: return delta_rule::add_to(plan, place);
        case GGML_OP_GLU: return activations::add_glu_to(plan, place);
        case GGML_OP_MUL: return expert_sum::add_to(plan, place);
        case GGML_OP_RMS_NORM: return norm::add_to(plan, place);
        case GGML_OP_UNARY: return activations::add_unary_to(plan, place);
        default: return;
    }
}
#endif

ggml_status puna_graph_compute(ggml_cgraph * graph, ggml_cplan * resources) {
#ifdef PUNA_HAS_STAGES
    if (!resources->use_ref) {
        Plan plan(*graph, resources->n_threads);
        for (int place = 0; place < plan.size; ++place) {
            if (plan.is_open(place)) {
                add_kernel(plan, place);
            }
        }
        // A kernel may drop an earlier node, which must not be a stage by then.
        for (int place = 0; place < plan.size; ++place) {
            if (plan.is_open(place)) {
                small_nodes::add_to(plan, place, *resources);
            }
        }
        std::vector<ggml_tensor *> nodes = plan.list_nodes();
        ggml_cgraph planned = *graph;
        planned.nodes = nodes.data();
        planned.size = planned.n_nodes = nodes.size();
        return ggml_graph_compute(&planned, resources);
    }
#endif
    return ggml_graph_compute(graph, resources);
}
