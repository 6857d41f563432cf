// Q8_0 weights times a few tokens. The time goes to waiting for memory, so several rows are read
// at once.
#pragma once

#include "matmul_operands.h"

namespace {
namespace reply {

// These processors may have cores of two speeds, and for one token ggml balances the work.
#if defined(__AVXVNNI__) && !defined(__AVX512F__)
constexpr int FEWEST_TOKENS = 2;
#else
constexpr int FEWEST_TOKENS = 1;
#endif
constexpr int MOST_TOKENS = 3;
constexpr int ROWS = CACHE_LINE / sizeof(float);  // so that no two threads write to one line
constexpr int STREAMS = 4;  // rows, far apart, that are read at once
constexpr int LEAD = 512;  // bytes by which each is fetched ahead

Lanes scale_of(const block_q8_0 & block) { return _mm256_cvtph_ps(_mm_set1_epi16(block.d)); }

// Of two blocks, summed in fours.
Lanes products(const block_q8_0 & weight, const block_q8_0 & input) {
    const __m256i bytes = bytes_of(weight);
    const __m256i twos =
        _mm256_maddubs_epi16(_mm256_abs_epi8(bytes), _mm256_sign_epi8(bytes_of(input), bytes));
    const __m256i fours = _mm256_madd_epi16(twos, _mm256_set1_epi16(1));
    return _mm256_cvtepi32_ps(fours) * (scale_of(weight) * scale_of(input));
}

template <int TOKENS>
void stream(const Product<block_q8_0, block_q8_0> product, int64_t first_row, int64_t end_row) {
    const int64_t apart = (end_row - first_row) / STREAMS;
    for (int64_t row = first_row; row < first_row + apart; ++row) {
        Lanes sums[STREAMS][TOKENS] = {};
        for (int64_t block = 0; block < product.blocks; ++block) {
            for (int i = 0; i < STREAMS; ++i) {
                const block_q8_0 & weight = product.row(row + i * apart)[block];
                _mm_prefetch(reinterpret_cast<const char *>(&weight) + LEAD, _MM_HINT_T0);
                for (int token = 0; token < TOKENS; ++token) {
                    sums[i][token] += products(weight, product.input(token)[block]);
                }
            }
        }
        for (int i = 0; i < STREAMS; ++i) {
            for (int token = 0; token < TOKENS; ++token) {
                product.output(token)[row + i * apart] = total(sums[i][token]);
            }
        }
    }
}

bool compute(const ggml_compute_params * params, const Product<block_q8_0, block_q8_0> & product) {
    static constexpr decltype(&stream<1>) by_tokens[MOST_TOKENS] = {
        stream<1>, stream<2>, stream<3>};
    if (product.tokens < FEWEST_TOKENS || product.tokens > MOST_TOKENS || product.rows % ROWS) {
        return false;
    }
    const auto [first_row, end_row] = product.share(params, ROWS);
    by_tokens[product.tokens - 1](product, first_row, end_row);
    return true;
}

}  // namespace reply
}  // namespace
