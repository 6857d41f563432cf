// F16, BF16 and F32 weights times tokens. Each row has a lane, so no sum goes across a vector, and
// a weight is widened once for a whole strip of tokens.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "bands.h"
#include "matmul_operands.h"

namespace {
namespace floats {

constexpr int SPAN = 4096 / BAND;  // columns that are transposed together, in the fastest cache
constexpr int STRIP = 128;  // tokens
// Tokens whose sums are in registers together. With fewer than six, the multipliers wait for them.
constexpr int TILE = std::max(DEPTH, 6);
constexpr int FEW_TOKENS = 4;  // up to which the time goes to waiting for memory

// A span of a band of rows, copied side by side. Rows that lie a power of two apart would
// push each other out of the fastest cache while they are transposed.
template <class Weight>
struct Patch {
    static constexpr int PIECE = sizeof(Broad) / sizeof(Weight);  // that one move copies
    alignas(CACHE_LINE) Weight rows[BAND][SPAN];
    int width;
    const char * ahead;  // as many bytes of the next band, which is fetched in its own order

    Patch(const Product & product, const Task & task, int64_t column) :
        width(std::min<int64_t>(SPAN, product.columns - column)),
        ahead(task.ahead + column * BAND * sizeof(Weight)) {
        for (int lane = 0; lane < BAND; ++lane) {
            const char * row = task.weights + lane * task.stride;
            const Weight * from = reinterpret_cast<const Weight *>(row) + column;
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
            fetch_line(ahead + column * BYTES + offset);
        }
        const auto row_of = [&](int lane) { return rows[lane] + column; };
        if constexpr (std::is_same_v<Weight, float>) {
            transpose_floats(to, row_of);
        } else if constexpr (std::is_same_v<Weight, ggml_bf16_t>) {
            transpose_halves<true>(to, row_of);
        } else {
            transpose_halves(to, row_of);
        }
    }
};

// The inputs of a strip, from some token and column on.
struct Inputs {
    const Route * routes;
    int64_t column;

    float at(int token, int j) const {
        return reinterpret_cast<const float *>(routes[token].input)[column + j];
    }

    Inputs from(int token, int j) const { return { routes + token, column + j }; }
};

template <class Weight>
struct Kernel {
    static size_t work_bytes(const Product & product) { return product.table_bytes(); }

    static void compute(const ggml_compute_params * params, const Product & product) {
        static constexpr decltype(&stream_band<1>) by_tokens[FEW_TOKENS] = {
            stream_band<1>, stream_band<2>, stream_band<3>, stream_band<4> };
        if (params->ith == 0) {
            product.make_tasks(BAND, STRIP, [&](int64_t index) { return product.input(index); });
        }
        for_each_band(params, product, BAND, [&](const Task & task) {
            fetch_first_band(product, task);
            (task.tokens <= FEW_TOKENS ? by_tokens[task.tokens - 1] : compute_band)(product, task);
        });
    }

    // Each column is used while the next are on their way.
    template <int TOKENS>
    static void stream_band(const Product & product, const Task & task) {
        Broad sums[TOKENS][VECTORS] = {};
        for (int64_t first = 0; first < product.columns; first += SPAN) {
            const Patch<Weight> patch(product, task, first);
            for (int column = 0; column < patch.width; column += LANES) {
                const Inputs inputs{ task.routes, first + column };
                Band columns[LANES];
                patch.transpose(columns, column);
                for (int v = 0; v < VECTORS; ++v) {
                    for (int i = 0; i < LANES; ++i) {
                        for (int token = 0; token < TOKENS; ++token) {
                            const Broad input = splat(inputs.at(token, i));
                            sums[token][v] = fused(columns[i].vectors[v], input, sums[token][v]);
                        }
                    }
                }
            }
        }
        for (int token = 0; token < TOKENS; ++token) {
            task.write(token, sums[token]);
        }
    }

    static void compute_band(const Product & product, const Task & task) {
        Band panel[SPAN], sums[STRIP];
        for (int64_t first = 0; first < product.columns; first += SPAN) {
            const Patch<Weight> patch(product, task, first);
            for (int column = 0; column < patch.width; column += LANES) {
                patch.transpose(panel + column, column);
            }
            const Inputs inputs{ task.routes, first };
            multiply<TILE>(sums, task.tokens, first ? &ONES : nullptr, inputs, panel, patch.width);
        }
        for (int token = 0; token < task.tokens; ++token) {
            task.write(token, sums[token]);
        }
    }
};

}  // namespace floats
}  // namespace
