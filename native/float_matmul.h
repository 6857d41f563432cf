// F16 and F32 weights times tokens. Each row has a lane, so no sum goes across a vector, and a
// weight is widened once for a whole strip of tokens.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "bands.h"
#include "matmul_operands.h"
#include "tasks.h"

namespace {
namespace floats {

constexpr int SPAN = 4096 / BAND;  // columns that are transposed together, in the fastest cache
constexpr int STRIP = 128;  // tokens
constexpr int FEW_TOKENS = 4;  // up to which the time goes to waiting for memory
constexpr int TASKS_PER_THREAD = 4;  // for each strip

// A span of a band of rows, copied side by side. Rows that lie a power of two apart would
// push each other out of the fastest cache while they are transposed.
template <class Weight>
struct Patch {
    static constexpr int PIECE = sizeof(Broad) / sizeof(Weight);  // that one move copies
    alignas(CACHE_LINE) Weight rows[BAND][SPAN];
    int width;
    const char * ahead;  // as many bytes of the next band, which is fetched in its own order

    Patch(const Product<Weight> & product, int64_t row, int64_t column) :
        width(std::min<int64_t>(SPAN, product.blocks - column)),
        ahead(reinterpret_cast<const char *>(product.row(row + BAND) + column * BAND)) {
        for (int lane = 0; lane < BAND; ++lane) {
            const Weight * from = product.row(row + lane) + column;
            if (width == SPAN) {
                for (int i = 0; i < SPAN; i += PIECE) {
                    std::memcpy(rows[lane] + i, from + i, sizeof(Broad));
                }
            } else {
                std::copy_n(from, width, rows[lane]);
            }
        }
    }

    // Fills LANES bands with as many columns.
    [[gnu::always_inline]] void transpose(Band * to, int column) const {
        constexpr int BYTES = BAND * sizeof(Weight);  // of a column
        for (int offset = 0; offset < LANES * BYTES; offset += CACHE_LINE) {
            _mm_prefetch(ahead + column * BYTES + offset, _MM_HINT_T1);
        }
        const auto row_of = [&](int lane) { return rows[lane] + column; };
        if constexpr (std::is_same_v<Weight, float>) {
            transpose_floats(to, row_of);
        } else {
            transpose_halves(to, row_of);
        }
    }
};

// One band of rows times a few tokens. Each column is used while the next are on their way.
template <class Weight, int TOKENS>
void stream_band(const Product<Weight> product, int64_t row) {
    Broad sums[TOKENS][VECTORS] = {};
    for (int64_t first = 0; first < product.blocks; first += SPAN) {
        const Patch<Weight> patch(product, row, first);
        for (int column = 0; column < patch.width; column += LANES) {
            Band columns[LANES];
            patch.transpose(columns, column);
            for (int v = 0; v < VECTORS; ++v) {
                for (int i = 0; i < LANES; ++i) {
                    for (int token = 0; token < TOKENS; ++token) {
                        const Broad input = splat(product.input(token)[first + column + i]);
                        sums[token][v] = fused(columns[i].vectors[v], input, sums[token][v]);
                    }
                }
            }
        }
    }
    for (int token = 0; token < TOKENS; ++token) {
        std::memcpy(product.output(token) + row, sums[token], sizeof(Band));
    }
}

// One band of rows times one strip of tokens.
template <class Weight>
void compute_band(const Product<Weight> product, int64_t row, int64_t first_token) {
    const int tokens = std::min<int64_t>(STRIP, product.tokens - first_token);
    const Factors inputs = {
        product.input(first_token), int64_t(product.input_stride / sizeof(float)), 1 };
    Band panel[SPAN], sums[STRIP];
    for (int64_t first = 0; first < product.blocks; first += SPAN) {
        const Patch<Weight> patch(product, row, first);
        for (int column = 0; column < patch.width; column += LANES) {
            patch.transpose(panel + column, column);
        }
        multiply(sums, tokens, first ? &ONES : nullptr, inputs.from(0, first), panel, patch.width);
    }
    for (int token = 0; token < tokens; ++token) {
        std::memcpy(product.output(first_token + token) + row, &sums[token], sizeof(Band));
    }
}

template <class Weight>
void compute(const ggml_compute_params * params, const Product<Weight> & product) {
    static constexpr decltype(&stream_band<Weight, 1>) by_tokens[FEW_TOKENS] = {
        stream_band<Weight, 1>, stream_band<Weight, 2>, stream_band<Weight, 3>,
        stream_band<Weight, 4>};
    // A task is a run of bands, so that what one fetches ahead is this thread's next.
    const int64_t bands = product.count_bands(BAND), strips = (product.tokens + STRIP - 1) / STRIP;
    const int runs = std::min<int64_t>(bands, TASKS_PER_THREAD * params->nth);
    share_tasks(params, runs * strips, [&](int task) {
        const int run = task % runs;
        for (int64_t band = bands * run / runs; band < bands * (run + 1) / runs; ++band) {
            const int64_t row = product.first_row(band, BAND);
            if (product.tokens <= FEW_TOKENS) {
                by_tokens[product.tokens - 1](product, row);
            } else {
                compute_band(product, row, task / runs * STRIP);
            }
        }
    });
}

}  // namespace floats
}  // namespace
