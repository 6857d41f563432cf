// F16 weights times many tokens. Each row has a lane, so no sum goes across a vector, and a weight
// is widened once for a whole strip of tokens.
#pragma once

#include <algorithm>
#include <cstring>

#include "bands.h"
#include "matmul_operands.h"
#include "tasks.h"

namespace {
namespace half {

constexpr int FEWEST_TOKENS = 32;  // below which transposing the weights costs more than it saves
constexpr int SPAN = 4096 / BAND;  // columns that are transposed together, in the fastest cache
constexpr int STRIP = 128;  // tokens

// Of LANES rows, as many columns.
void transpose(Band * to, int part, const ggml_half * from, int64_t stride) {
    Lanes twos[LANES], fours[LANES];
    for (int i = 0; i < LANES; i += 2) {
        const Lanes a = load_halves(from + i * stride), b = load_halves(from + (i + 1) * stride);
        twos[i] = _mm256_unpacklo_ps(a, b);
        twos[i + 1] = _mm256_unpackhi_ps(a, b);
    }
    for (int i = 0; i < LANES; i += 2) {
        const int first = i / 4 * 4 + i % 4 / 2;
        fours[i] = _mm256_shuffle_ps(twos[first], twos[first + 2], 0x44);
        fours[i + 1] = _mm256_shuffle_ps(twos[first], twos[first + 2], 0xee);
    }
    for (int i = 0; i < LANES / 2; ++i) {
        store(to[i].lanes + part, _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20));
        store(to[i + 4].lanes + part, _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31));
    }
}

// One band of rows times one strip of tokens.
void compute_band(const Product<ggml_half, float> & product, int64_t row, int64_t first_token) {
    const int tokens = std::min<int64_t>(STRIP, product.tokens - first_token);
    const int whole = tokens / DEPTH * DEPTH;  // the rest are done with some tokens before them
    Band ones, panel[SPAN], sums[STRIP], last_sums[DEPTH];
    std::fill_n(ones.lanes, BAND, 1);
    for (int64_t first = 0; first < product.blocks; first += SPAN) {
        const int span = std::min<int64_t>(SPAN, product.blocks - first);
        for (int part = 0; part < BAND; part += LANES) {
            const ggml_half * rows = product.row(row + part) + first;
            for (int i = 0; i < span; i += LANES) {
                transpose(panel + i, part, rows + i, product.weight_stride);
            }
        }
        const auto add = [&](Band * to, int token, int count) {
            const float * inputs = product.input(first_token + token) + first;
            const Band * fade = first ? &ones : nullptr;
            multiply(to, count, fade, inputs, product.input_stride, 1, panel, span);
        };
        add(sums, 0, whole);
        if (whole < tokens) {
            add(last_sums, tokens - DEPTH, DEPTH);
        }
    }
    for (int i = 0; i < tokens; ++i) {
        const Band & sum = i < whole ? sums[i] : last_sums[i - (tokens - DEPTH)];
        std::memcpy(product.output(first_token + i) + row, &sum, sizeof(sum));
    }
}

bool compute(const ggml_compute_params * params, const Product<ggml_half, float> & product) {
    if (product.tokens < FEWEST_TOKENS || product.rows % BAND || product.blocks % LANES) {
        return false;
    }
    const int bands = product.rows / BAND, strips = (product.tokens + STRIP - 1) / STRIP;
    share_tasks(params, bands * strips, [&](int task) {
        compute_band(product, task % bands * BAND, task / bands * STRIP);
    });
    ggml_barrier(params->threadpool);  // another product may follow within one operation
    return true;
}

}  // namespace half
}  // namespace
