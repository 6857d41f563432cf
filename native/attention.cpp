// Flash attention on x86 with AVX2, over a 16-bit cache. What it does not cover goes to ggml.

#include "ggml-impl.h"
#include "ggml-cpu-impl.h"
#include "ops.h"

extern "C" void puna_attention(const ggml_compute_params * params, ggml_tensor * result);

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && !defined(_MSC_VER)
#define PUNA_HAS_ATTENTION
#include "prompt_attention.h"
#include "reply_attention.h"
#endif

void puna_attention(const ggml_compute_params * params, ggml_tensor * result) {
#ifdef PUNA_HAS_ATTENTION
    const Operands operands(result);
    if (operands.is_covered() && !params->use_ref) {
        if (operands.mask && operands.tokens < prompt::FEWEST_TOKENS) {
            return reply::Attention(result).compute(params);
        }
        return prompt::Attention(result).compute(params);
    }
#endif
    ggml_compute_forward_flash_attn_ext(params, result);
}
