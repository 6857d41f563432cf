// Q8_0 and Q5_0 weights times tokens, on x86 with AVX2. What it does not cover goes to ggml.

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"
#include "ggml-cpu-impl.h"
#include "llamafile/sgemm.h"

extern "C" decltype(llamafile_sgemm) puna_matmul;

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && !defined(_MSC_VER)
#define PUNA_HAS_MATMUL
#include "prompt_matmul.h"
#include "reply_matmul.h"
#endif

bool puna_matmul(const ggml_compute_params * params, int64_t rows, int64_t tokens, int64_t blocks,
                 const void * weights, int64_t weight_stride, const void * inputs,
                 int64_t input_stride, void * outputs, int64_t output_stride, int weight_type,
                 int input_type, int output_type) {
#ifdef PUNA_HAS_MATMUL
    if (input_type == GGML_TYPE_Q8_0 && output_type == GGML_TYPE_F32 && rows % prompt::ROWS == 0) {
        const auto share = [&](int thread) {
            return rows / prompt::ROWS * thread / params->nth * prompt::ROWS;
        };
        const Product product{
            weights, static_cast<const block_q8_0 *>(inputs), static_cast<float *>(outputs),
            share(params->ith), share(params->ith + 1), tokens, blocks,
            weight_stride, input_stride, output_stride};
        const bool is_reply = tokens <= reply::MOST_TOKENS;
        if (weight_type == GGML_TYPE_Q8_0 && tokens >= reply::FEWEST_TOKENS) {
            is_reply ? reply::compute(product) : prompt::compute<block_q8_0>(product);
            return true;
        }
        if (weight_type == GGML_TYPE_Q5_0 && !is_reply) {
            prompt::compute<block_q5_0>(product);
            return true;
        }
    }
#endif
    return llamafile_sgemm(params, rows, tokens, blocks, weights, weight_stride, inputs,
                           input_stride, outputs, output_stride, weight_type, input_type,
                           output_type);
}
