// Quantised weights times many tokens. The time goes to arithmetic. ggml spreads a block of one row
// over a vector, and converts and scales after every 32 products; here each row has a lane, and
// that comes after every 256 or 512.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "matmul_operands.h"
#include "words.h"

namespace {
namespace prompt {

constexpr int FEWEST_TOKENS = 4;
constexpr int GROUPS = 2;  // of rows, a vector each
constexpr int ROWS = GROUPS * BROAD_LANES;
constexpr int TILE = 4;  // tokens whose sums are in registers together
constexpr int FOURS = QK8_0 / 4;
constexpr int WORDS = FOURS * WORDS_OF_FOUR_BYTES;  // of a block
constexpr int SPAN = 4096 / (WORDS * ROWS);  // blocks that the fastest cache holds, rearranged
constexpr int STRIP = 1024 / WORDS;  // tokens that are prepared together, in the next cache

// One block of each of ROWS rows.
struct Panel {
    BroadIntegers words[WORDS][GROUPS];
    Broad scales[GROUPS];
};

// One block of a token, in the order of a Panel.
struct Input {
    int32_t words[WORDS];
    int32_t first_sum;
    float scale;
};

void prepare(Input & to, const block_q8_0 & block) {
    __m256i words[WORDS_OF_FOUR_BYTES];
    input_words(words, bytes_of(block));
    std::memcpy(to.words, words, sizeof(words));
    to.first_sum = first_sum(bytes_of(block));
    to.scale = _cvtsh_ss(block.d);
}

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

// Transposes one block of LANES rows, which are `stride` blocks apart, four bytes at a time.
template <class Block>
void rearrange(Panel & to, int part, const Block * rows, int64_t stride) {
    for (int half = 0; half < 2; ++half) {
        __m256i in[4];
        for (int row = 0; row < 4; ++row) {
            in[row] = halves_of(rows[row * stride], rows[(row + 4) * stride], half);
        }
        const __m256i low[] = {
            _mm256_unpacklo_epi32(in[0], in[1]), _mm256_unpacklo_epi32(in[2], in[3])};
        const __m256i high[] = {
            _mm256_unpackhi_epi32(in[0], in[1]), _mm256_unpackhi_epi32(in[2], in[3])};
        const __m256i out[] = {
            _mm256_unpacklo_epi64(low[0], low[1]), _mm256_unpackhi_epi64(low[0], low[1]),
            _mm256_unpacklo_epi64(high[0], high[1]), _mm256_unpackhi_epi64(high[0], high[1]),
        };
        for (int i = 0; i < 4; ++i) {
            __m256i words[WORDS_OF_FOUR_BYTES];
            weight_words(words, out[i]);
            for (int word = 0; word < WORDS_OF_FOUR_BYTES; ++word) {
                BroadIntegers * place = to.words[word * FOURS + 4 * half + i];
                reinterpret_cast<__m256i *>(place)[part] = words[word];
            }
        }
    }
    const auto scale = [&](int row) { return static_cast<short>(rows[row * stride].d); };
    reinterpret_cast<Lanes *>(to.scales)[part] = _mm256_cvtph_ps(_mm_setr_epi16(
        scale(0), scale(1), scale(2), scale(3), scale(4), scale(5), scale(6), scale(7)));
}

// Adds the products of `count` panels and TOKENS tokens to `sums`.
// Beside each panel, `lines` more cache lines are fetched from `ahead` on.
template <int TOKENS>
void multiply(Broad (*sums)[GROUPS], const Panel * panels, const Input * inputs, int count,
              const char * ahead, int lines) {
    for (const Panel * panel = panels; panel < panels + count; ++panel, inputs += TILE) {
        for (int line = 0; line < lines; ++line, ahead += CACHE_LINE) {
            _mm_prefetch(ahead, _MM_HINT_T1);
        }
        BroadIntegers dots[TOKENS][GROUPS];
        for (int token = 0; token < TOKENS; ++token) {
            const int32_t first = WORDS_OF_FOUR_BYTES == 1 ? inputs[token].first_sum : 0;
            std::fill_n(dots[token], GROUPS, BroadIntegers{} + first);
        }
#pragma GCC unroll 16
        for (int word = 0; word < WORDS; ++word) {
            for (int token = 0; token < TOKENS; ++token) {
                const BroadIntegers values = BroadIntegers{} + inputs[token].words[word];
                for (int group = 0; group < GROUPS; ++group) {
                    BroadIntegers & dot = dots[token][group];
                    dot = add_products(dot, panel->words[word][group], values);
                    asm("" : "+v"(dot));  // or the sums are reordered, and overflow the registers
                }
            }
        }
        for (int token = 0; token < TOKENS; ++token) {
            for (int group = 0; group < GROUPS; ++group) {
                const Broad scales = panel->scales[group] * inputs[token].scale;
                sums[token][group] += __builtin_convertvector(dots[token][group], Broad) * scales;
            }
        }
    }
}

template <class Block>
void compute_rows(const Product<Block, block_q8_0> & product, int64_t row, const Input * inputs,
                  int64_t first_token, int tokens) {
    static constexpr decltype(&multiply<1>) by_tokens[TILE] = {
        multiply<1>, multiply<2>, multiply<3>, multiply<4>};
    const int64_t blocks = product.blocks, stride = product.weight_stride;
    Panel panels[SPAN];
    Broad sums[STRIP][GROUPS];
    std::memset(sums, 0, tokens * sizeof(sums[0]));
    const Block * rows = product.row(row);
    // The next rows are fetched evenly over the work on these.
    const int tiles = (tokens + TILE - 1) / TILE;
    const int lines = ROWS * sizeof(Block) / (tiles * CACHE_LINE) + 1;
    for (int64_t first = 0; first < blocks; first += SPAN) {
        const int count = std::min<int64_t>(SPAN, blocks - first);
        for (int part = 0; part < ROWS / LANES; ++part) {
            for (int i = 0; i < count; ++i) {
                rearrange(panels[i], part, rows + part * LANES * stride + first + i, stride);
            }
        }
        auto ahead = reinterpret_cast<const char *>(rows + ROWS * (stride + first));
        for (int token = 0; token < tokens; token += TILE) {
            const Input * tile = inputs + token * blocks + first * TILE;
            const auto multiply_tile = by_tokens[std::min(TILE, tokens - token) - 1];
            multiply_tile(sums + token, panels, tile, count, ahead, lines);
            ahead += count * lines * CACHE_LINE;
        }
    }
    for (int token = 0; token < tokens; ++token) {
        std::memcpy(product.output(first_token + token) + row, sums[token], sizeof(sums[token]));
    }
}

template <class Block>
bool compute(const ggml_compute_params * params, const Product<Block, block_q8_0> & product) {
    if (product.tokens < FEWEST_TOKENS || product.rows % ROWS) {
        return false;
    }
    const auto [first_row, end_row] = product.share(params, ROWS);
    thread_local std::vector<Input> inputs;
    const int64_t blocks = product.blocks;
    inputs.resize(std::max<size_t>(inputs.size(), STRIP * blocks));
    for (int64_t first = 0; first < product.tokens; first += STRIP) {
        const int count = std::min<int64_t>(STRIP, product.tokens - first);
        for (int token = 0; token < count; ++token) {
            Input * to = &inputs[token / TILE * TILE * blocks + token % TILE];
            for (int64_t block = 0; block < blocks; ++block) {
                prepare(to[block * TILE], product.input(first + token)[block]);
            }
        }
        for (int64_t row = first_row; row < end_row; row += ROWS) {
            compute_rows(product, row, inputs.data(), first, count);
        }
    }
    return true;
}

}  // namespace prompt
}  // namespace
