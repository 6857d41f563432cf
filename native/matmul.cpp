// Weights times tokens, on x86 with AVX2. Types that it does not cover go to ggml.
//
// A token's products have the same bits at every width and on any number of threads: each kernel
// adds up a row's blocks one by one and in order. The weights alone decide whose kernel runs.

#include "ggml-cpu-impl.h"
#include "ops.h"
#include "tiled/tiled.h"

extern "C" decltype(ggml_compute_forward_mul_mat_tiled) puna_matmul;

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && !defined(_MSC_VER)
#define PUNA_HAS_MATMUL
#include "float_matmul.h"
#include "prompt_matmul.h"
#include "reply_matmul.h"

namespace {

template <class Block>
void compute(const ggml_compute_params * params, ggml_tensor * result) {
    const ggml_tensor * weights = result->src[0];
    if (weights->ne[1] < BAND || weights->ne[0] % LANES) {
        // ggml's reference takes one dot product at a time, so it is the same at every width too.
        ggml_compute_params reference = *params;
        reference.use_ref = true;
        return ggml_compute_forward_mul_mat(&reference, result);
    }
    for_each_product<Block>(params, result, [&](const Product<Block> & product) {
        if constexpr (std::is_arithmetic_v<Block>) {
            floats::compute(params, product);
        } else if (product.tokens <= reply::MOST_TOKENS) {
            reply::compute(params, product);
        } else {
            prompt::compute(params, product);
        }
    });
}

decltype(&compute<float>) kernel_for(ggml_type weights) {
    switch (weights) {
        case GGML_TYPE_F32: return compute<float>;
        case GGML_TYPE_F16: return compute<ggml_half>;
        case GGML_TYPE_Q8_0: return compute<block_q8_0>;
        case GGML_TYPE_Q5_0: return compute<block_q5_0>;
        default: return nullptr;
    }
}

}  // namespace
#endif

bool puna_matmul(const ggml_compute_params * params, ggml_tensor * result) {
#ifdef PUNA_HAS_MATMUL
    const ggml_tensor *weights = result->src[0], *inputs = result->src[1];
    const auto kernel = kernel_for(weights->type);
    if (kernel && inputs->type == GGML_TYPE_F32 && inputs->nb[0] == sizeof(float) &&
        weights->nb[0] == ggml_type_size(weights->type) && !params->use_ref) {
        kernel(params, result);
        return true;
    }
#endif
    return ggml_compute_forward_mul_mat_tiled(params, result);
}
