// Weights times tokens, also through experts, on x86 with AVX2. Other types go to ggml.
//
// A token's products have the same bits at every width and on any number of threads: each kernel
// adds up a row's blocks one by one and in order. The weights alone decide whose kernel runs.

#include "ggml-cpu-impl.h"
#include "ops.h"
#include "repack.h"
#include "traits.h"

extern "C" {
decltype(ggml_cpu_extra_compute_forward) puna_matmul;
decltype(ggml_cpu_extra_work_size) puna_matmul_work_size;
}
ggml_backend_buffer_type_t puna_repack_buffer_type();

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && !defined(_MSC_VER)
#include "float_matmul.h"
#include "quantised_matmul.h"

namespace {

struct Kernel {
    void (*compute)(const ggml_compute_params *, const Product &);
    size_t (*work_bytes)(const Product &);
};

template <class Its>
constexpr Kernel KERNEL = { Its::compute, Its::work_bytes };

const Kernel * kernel_for(ggml_type weights) {
    switch (weights) {
        case GGML_TYPE_F32: return &KERNEL<floats::Kernel<float>>;
        case GGML_TYPE_F16: return &KERNEL<floats::Kernel<ggml_fp16_t>>;
        case GGML_TYPE_BF16: return &KERNEL<floats::Kernel<ggml_bf16_t>>;
        case GGML_TYPE_Q8_0: return &KERNEL<quantised::Kernel<Q8_0>>;
        case GGML_TYPE_Q6_K: return &KERNEL<quantised::Kernel<Q6_K>>;
        case GGML_TYPE_Q4_K: return &KERNEL<quantised::Kernel<Q4_K>>;
        case GGML_TYPE_Q5_K: return &KERNEL<quantised::Kernel<Q5_K>>;
        case GGML_TYPE_Q3_K: return &KERNEL<quantised::Kernel<Q3_K>>;
        case GGML_TYPE_Q2_K: return &KERNEL<quantised::Kernel<Q2_K>>;
        case GGML_TYPE_Q5_0: return &KERNEL<quantised::Kernel<Q5_0>>;
        case GGML_TYPE_Q4_0: return &KERNEL<quantised::Kernel<Q4_0>>;
        case GGML_TYPE_IQ4_XS: return &KERNEL<quantised::Kernel<IQ4_XS>>;
        case GGML_TYPE_IQ4_NL: return &KERNEL<quantised::Kernel<IQ4_NL>>;
        case GGML_TYPE_MXFP4: return &KERNEL<quantised::Kernel<MXFP4>>;
        default: return nullptr;
    }
}

const Kernel * kernel_for(const ggml_tensor * result) {
    const ggml_tensor *weights = result->src[0], *inputs = result->src[1];
    const bool is_product = result->op == GGML_OP_MUL_MAT_ID ||
                            (result->op == GGML_OP_MUL_MAT &&
                             ggml_get_op_params_i32(result, 1) != GGML_HINT_SRC0_IS_HADAMARD);
    const bool is_covered = is_product && inputs->type == GGML_TYPE_F32 &&
                            inputs->nb[0] == sizeof(float) && result->type == GGML_TYPE_F32 &&
                            weights->nb[0] == ggml_type_size(weights->type);
    return is_covered ? kernel_for(weights->type) : nullptr;
}

// A few rows of floats would leave most lanes empty.
bool is_too_small(const ggml_tensor * weights) {
    const int64_t columns = weights->ne[0], rows = weights->ne[1];
    return !columns || (!ggml_is_quantized(weights->type) && (rows < BAND || columns % LANES));
}

}  // namespace

bool puna_matmul(ggml_compute_params * params, ggml_tensor * result) {
    const Kernel * kernel = kernel_for(result);
    if (!kernel) {
        return false;
    }
    if (!is_too_small(result->src[0])) {
        const auto address = GGML_PAD(reinterpret_cast<uintptr_t>(params->wdata), CACHE_LINE);
        kernel->compute(params, Product(result, params->nth, reinterpret_cast<char *>(address)));
        return true;
    }
    // ggml's reference and its experts take one dot product at a time, the same at every width.
    if (result->op == GGML_OP_MUL_MAT) {
        ggml_compute_params reference = *params;
        reference.use_ref = true;
        ggml_compute_forward_mul_mat(&reference, result);
    }
    return result->op == GGML_OP_MUL_MAT;
}

bool puna_matmul_work_size(int threads, const ggml_tensor * result, size_t * size) {
    const Kernel * kernel = kernel_for(result);
    if (!kernel || is_too_small(result->src[0])) {
        return false;
    }
    *size = CACHE_LINE + Tasks::bytes(threads) + kernel->work_bytes(Product(result, threads));
    return true;
}

// Our kernels read every type that ggml would repack, so weights need no second copy in RAM.
ggml_backend_buffer_type_t puna_repack_buffer_type() { return nullptr; }

#else

bool puna_matmul(ggml_compute_params * params, ggml_tensor * result) {
    return ggml_cpu_extra_compute_forward(params, result);
}

bool puna_matmul_work_size(int threads, const ggml_tensor * result, size_t * size) {
    return ggml_cpu_extra_work_size(threads, result, size);
}

ggml_backend_buffer_type_t puna_repack_buffer_type() {
    return ggml_backend_cpu_repack_buffer_type();
}

#endif
