// Q8_0, Q5_0 and F16 weights times tokens, on x86 with AVX2. What it does not cover goes to ggml.

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"
#include "ggml-cpu-impl.h"
#include "llamafile/sgemm.h"

extern "C" decltype(llamafile_sgemm) puna_matmul;

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && !defined(_MSC_VER)
#define PUNA_HAS_MATMUL
#include "half_matmul.h"
#include "prompt_matmul.h"
#include "reply_matmul.h"
#endif

bool puna_matmul(const ggml_compute_params * params, int64_t rows, int64_t tokens, int64_t blocks,
                 const void * weights, int64_t weight_stride, const void * inputs,
                 int64_t input_stride, void * outputs, int64_t output_stride, int weight_type,
                 int input_type, int output_type) {
#ifdef PUNA_HAS_MATMUL
    const auto of = [&](auto weight, auto input) {
        return Product<decltype(weight), decltype(input)>{
            weights, inputs, outputs, rows, tokens, blocks,
            weight_stride, input_stride, output_stride};
    };
    const auto is = [&](int weight, int input) {
        return weight_type == weight && input_type == input && output_type == GGML_TYPE_F32;
    };
    const block_q8_0 q8{};
    if (is(GGML_TYPE_Q8_0, GGML_TYPE_Q8_0) &&
        (reply::compute(params, of(q8, q8)) || prompt::compute(params, of(q8, q8)))) {
        return true;
    }
    if (is(GGML_TYPE_Q5_0, GGML_TYPE_Q8_0) && prompt::compute(params, of(block_q5_0{}, q8))) {
        return true;
    }
    if (is(GGML_TYPE_F16, GGML_TYPE_F32) && half::compute(params, of(ggml_half{}, float{}))) {
        return true;
    }
#endif
    return llamafile_sgemm(params, rows, tokens, blocks, weights, weight_stride, inputs,
                           input_stride, outputs, output_stride, weight_type, input_type,
                           output_type);
}
