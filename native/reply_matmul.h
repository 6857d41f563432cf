// Quantised weights times a few tokens. The time goes to waiting for memory, so the rows of a
// vector's lanes lie far apart, and each is read as a stream of its own.
#pragma once

#include <algorithm>
#include <vector>

#include "blocks.h"
#include "matmul_operands.h"
#include "tasks.h"
#include "words.h"

namespace {
namespace reply {

constexpr int MOST_TOKENS = 3;
constexpr int LEAD = 512;  // bytes by which each stream is fetched ahead
// Long streams are fastest, but these processors may have cores of two speeds.
#if defined(__AVXVNNI__) && !defined(__AVX512F__)
constexpr int TASKS_PER_THREAD = 4;
#else
constexpr int TASKS_PER_THREAD = 1;
#endif

// The dot product of the input with each row's block.
template <class Block>
[[gnu::always_inline]] inline Integers dots_of(const Column<Block> column,
                                               const block_q8_0 & input) {
    Integers fours[4] = {};
    for (int half = 0; half < 2; ++half) {
        const __m256i values = _mm256_broadcastsi128_si256(
            _mm_loadu_si128(reinterpret_cast<const __m128i *>(input.qs) + half));
        for (int row = 0; row < 4; ++row) {
            // The weights must be unsigned, so their signs go to the inputs.
            const __m256i weights = column.halves(row, half);
            fours[row] = add_byte_products(fours[row], _mm256_abs_epi8(weights),
                                           _mm256_sign_epi8(values, weights));
        }
    }
    const auto fold = [](Integers a, Integers b) {
        return Integers(_mm256_hadd_epi32(__m256i(a), __m256i(b)));
    };
    return fold(fold(fours[0], fours[1]), fold(fours[2], fours[3]));
}

// LANES streams of `length` rows each, from `first_row` on.
template <class Block, int TOKENS>
void stream(const Product<Block> product, const block_q8_0 * inputs, int64_t first_row,
            int64_t length) {
    for (int64_t row = first_row; row < first_row + length; ++row) {
        Lanes sums[TOKENS] = {};
        for (int64_t block = 0; block < product.blocks; ++block) {
            const Column<Block> column{ product.row(row) + block, length * product.weight_stride };
            for (int lane = 0; lane < LANES; ++lane) {
                _mm_prefetch(reinterpret_cast<const char *>(&column[lane]) + LEAD, _MM_HINT_T0);
            }
            const Lanes scales = column.scales();
            for (int token = 0; token < TOKENS; ++token) {
                const block_q8_0 & input = inputs[token * product.blocks + block];
                const Integers dots = dots_of(column, input);
                sums[token] = add_block(sums[token], dots, scales, _cvtsh_ss(input.d));
            }
        }
        for (int token = 0; token < TOKENS; ++token) {
            for (int lane = 0; lane < LANES; ++lane) {
                product.output(token)[row + lane * length] = sums[token][lane];
            }
        }
    }
}

template <class Block>
void compute(const ggml_compute_params * params, const Product<Block> & product) {
    static constexpr decltype(&stream<Block, 1>) by_tokens[MOST_TOKENS] = {
        stream<Block, 1>, stream<Block, 2>, stream<Block, 3>};
    const auto stream_rows = by_tokens[product.tokens - 1];
    // Each thread quantises all inputs, which is quicker than waiting for the others.
    thread_local std::vector<block_q8_0> inputs;
    inputs.resize(std::max<size_t>(inputs.size(), MOST_TOKENS * product.blocks));
    for (int token = 0; token < product.tokens; ++token) {
        block_q8_0 * to = &inputs[token * product.blocks];
        quantize_row_q8_0(product.input(token), to, product.blocks * QK8_0);
    }
    const int64_t bands = product.rows / LANES, tasks = TASKS_PER_THREAD * params->nth;
    share_tasks(params, tasks, [&](int task) {
        const int64_t first = bands * task / tasks, end = bands * (task + 1) / tasks;
        stream_rows(product, inputs.data(), first * LANES, end - first);
        if (end == bands && product.rows % LANES) {
            stream_rows(product, inputs.data(), product.first_row(bands, LANES), 1);
        }
    });
}

}  // namespace reply
}  // namespace
