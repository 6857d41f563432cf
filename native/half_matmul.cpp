// F16 weights times many tokens, on x86 with AVX2: the whole cost of an embedding model.
//
// ggml rounds the tokens to 16 bits, and widens both sides again for every few products. Here a
// panel of weights is widened once, with a lane for each row, and then meets every token.

#include "half_matmul.h"

#ifdef PUNA_HAS_HALF_MATMUL

#include <algorithm>

#include "lanes.h"

namespace {

constexpr int GROUPS = 2;  // of rows, a vector each
constexpr int ROWS = GROUPS * LANES;
constexpr int TILE = 6;  // tokens whose sums are in registers together
constexpr int SPAN = 256;  // columns of a panel, which stays in the fastest cache
constexpr int STRIP = 43 * TILE;  // tokens whose part of those columns stays in the next cache
constexpr int FEWEST_TOKENS = 12;  // to pay for rearranging the weights

using Column = Lanes[GROUPS];

// Widens LANES columns of ROWS rows, and transposes them.
void rearrange(Column * to, const ggml_fp16_t * rows, int64_t stride) {
    const auto part = [&](int row) {
        return _mm_loadu_si128(reinterpret_cast<const __m128i *>(rows + row * stride));
    };
    __m256i ones[LANES], twos[LANES], fours[LANES];  // each half has that many rows side by side
    for (int i = 0; i < LANES; ++i) {
        ones[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(part(i)), part(i + LANES), 1);
    }
    for (int i = 0; i < 4; ++i) {
        twos[i] = _mm256_unpacklo_epi16(ones[2 * i], ones[2 * i + 1]);
        twos[i + 4] = _mm256_unpackhi_epi16(ones[2 * i], ones[2 * i + 1]);
    }
    for (int i = 0; i < 4; ++i) {
        const int place = i / 2 * 4 + i % 2;
        fours[place] = _mm256_unpacklo_epi32(twos[2 * i], twos[2 * i + 1]);
        fours[place + 2] = _mm256_unpackhi_epi32(twos[2 * i], twos[2 * i + 1]);
    }
    for (int column = 0; column < LANES; ++column) {
        const __m256i first = fours[column & ~1], second = fours[column | 1];
        const __m256i halves = column % 2 ? _mm256_unpackhi_epi64(first, second)
                                          : _mm256_unpacklo_epi64(first, second);
        to[column][0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
        to[column][1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
    }
}

// The products of a panel and TOKENS tokens, which replace the outputs or are added to them.
template <int TOKENS>
void multiply(const HalfProduct & product, const Column * panel, int columns, const float * inputs,
              float * outputs, bool is_added) {
    const int64_t input_stride = product.input_stride, output_stride = product.output_stride;
    Lanes sums[TOKENS][GROUPS] = {};
    for (int token = 0; token < TOKENS; ++token) {
        _mm_prefetch(reinterpret_cast<const char *>(outputs + token * output_stride), _MM_HINT_T0);
    }
#pragma GCC unroll 4
    for (int column = 0; column < columns; ++column) {
#pragma GCC unroll 6
        for (int token = 0; token < TOKENS; ++token) {
            const Lanes value = splat(inputs[token * input_stride + column]);
            sums[token][0] = _mm256_fmadd_ps(panel[column][0], value, sums[token][0]);
            sums[token][1] = _mm256_fmadd_ps(panel[column][1], value, sums[token][1]);
        }
    }
#pragma GCC unroll 6
    for (int token = 0; token < TOKENS; ++token) {
        float * output = outputs + token * output_stride;
        store(output, is_added ? load(output) + sums[token][0] : sums[token][0]);
        store(output + LANES, is_added ? load(output + LANES) + sums[token][1] : sums[token][1]);
    }
}

void compute_panel(const HalfProduct & product, int64_t row, int64_t column, int64_t first_token) {
    static constexpr decltype(&multiply<1>) by_tokens[TILE] = {
        multiply<1>, multiply<2>, multiply<3>, multiply<4>, multiply<5>, multiply<6>};
    const int columns = std::min<int64_t>(SPAN, product.columns - column);
    const ggml_fp16_t * weights = product.weights + row * product.weight_stride + column;
    Column panel[SPAN];
    for (int i = 0; i < columns; i += LANES) {
        rearrange(panel + i, weights + i, product.weight_stride);
    }
    const int64_t end = std::min(product.tokens, first_token + STRIP);
    for (int64_t token = first_token, ahead = ROWS; token < end; token += TILE, ++ahead) {
        if (ahead < 2 * ROWS) {  // a row of the next panel beside each tile
            const auto next = reinterpret_cast<const char *>(weights + ahead * product.weight_stride);
            for (size_t offset = 0; offset < columns * sizeof(ggml_fp16_t); offset += CACHE_LINE) {
                _mm_prefetch(next + offset, _MM_HINT_T1);
            }
        }
        by_tokens[std::min<int64_t>(TILE, end - token) - 1](
            product, panel, columns, product.inputs + token * product.input_stride + column,
            product.outputs + token * product.output_stride + row, column > 0);
    }
}

}  // namespace

bool HalfProduct::compute(int thread, int threads) const {
    if (tokens < FEWEST_TOKENS || !columns || columns % LANES || rows % ROWS) {
        return false;
    }
    const auto share = [&](int index) { return rows / ROWS * index / threads * ROWS; };
    for (int64_t token = 0; token < tokens; token += STRIP) {
        for (int64_t column = 0; column < columns; column += SPAN) {
            for (int64_t row = share(thread); row < share(thread + 1); row += ROWS) {
                compute_panel(*this, row, column, token);
            }
        }
    }
    return true;
}

#endif
