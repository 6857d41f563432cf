// Quantised blocks, as the kernels of all widths read and add them.
//
// A type of weights is described once, by `halves_of`. A block's products are summed as integers,
// which is exact in any order. Only `add_block` rounds, once for each block of a row.
#pragma once

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"
#include "lanes.h"
#include "quants.h"

namespace {

// Half of the values of each of two blocks, as signed bytes.
__m256i halves_of(const block_q8_0 & low, const block_q8_0 & high, int half) {
    return _mm256_loadu2_m128i(reinterpret_cast<const __m128i *>(high.qs) + half,
                               reinterpret_cast<const __m128i *>(low.qs) + half);
}

// A value's four low bits are in `qs` and its fifth in `qh`, and 16 is taken off.
__m256i halves_of(const block_q5_0 & low, const block_q5_0 & high, int half) {
    const __m256i both = _mm256_loadu2_m128i(reinterpret_cast<const __m128i *>(high.qs),
                                             reinterpret_cast<const __m128i *>(low.qs));
    const __m256i nibbles = _mm256_srli_epi16(both, 4 * half) & _mm256_set1_epi8(0x0f);
    // Each value's byte of `qh`, with all bits set but its own.
    constexpr int64_t EACH = 0x0101010101010101;
    const __m256i fifths = _mm256_loadu2_m128i(reinterpret_cast<const __m128i *>(high.qh),
                                               reinterpret_cast<const __m128i *>(low.qh));
    const int64_t first = 2 * half * EACH, second = first + EACH;
    const __m256i spread = _mm256_shuffle_epi8(fifths, __m256i{ first, second, first, second }) |
                           _mm256_set1_epi64x(0x7fbfdfeff7fbfdfe);
    const __m256i has_fifth = _mm256_cmpeq_epi8(spread, _mm256_set1_epi8(-1));
    return nibbles | (~has_fifth & _mm256_set1_epi8(-16));
}

// The same block of LANES rows, which are `stride` bytes apart.
template <class Block>
struct Column {
    const Block * first;
    size_t stride;

    const Block & operator[](int row) const {
        const char * bytes = reinterpret_cast<const char *>(first);
        return *reinterpret_cast<const Block *>(bytes + row * stride);
    }

    // Half of the values of one of the first four rows, and of the fourth row after it.
    __m256i halves(int row, int half) const {
        return halves_of((*this)[row], (*this)[row + 4], half);
    }

    Lanes scales() const {
        const auto scale = [&](int row) { return static_cast<short>((*this)[row].d); };
        return _mm256_cvtph_ps(_mm_setr_epi16(scale(0), scale(1), scale(2), scale(3), scale(4),
                                              scale(5), scale(6), scale(7)));
    }
};

template <class Floats, class Dots>
Floats add_block(Floats sums, Dots dots, Floats weight_scales, float input_scale) {
    return fused(__builtin_convertvector(dots, Floats), weight_scales * input_scale, sums);
}

}  // namespace
