// Quantised weights times many tokens. The time goes to arithmetic. ggml spreads a block of one row
// over a vector, and converts and scales after every 32 products; here each row has a lane, and
// that comes after every 256 or 512.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "blocks.h"
#include "matmul_operands.h"
#include "words.h"

namespace {
namespace prompt {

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
    const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i *>(block.qs));
    __m256i words[WORDS_OF_FOUR_BYTES];
    input_words(words, bytes);
    std::memcpy(to.words, words, sizeof(words));
    to.first_sum = first_sum(bytes);
    to.scale = _cvtsh_ss(block.d);
}

// Transposes a column four bytes at a time, into one part of a panel.
template <class Block>
void rearrange(Panel & to, int part, const Column<Block> column) {
    for (int half = 0; half < 2; ++half) {
        __m256i in[4];
        for (int row = 0; row < 4; ++row) {
            in[row] = column.halves(row, half);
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
    reinterpret_cast<Lanes *>(to.scales)[part] = column.scales();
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
            BroadIntegers weights[GROUPS];
            for (int group = 0; group < GROUPS; ++group) {
                weights[group] = in_register(panel->words[word][group]);
            }
            for (int token = 0; token < TOKENS; ++token) {
                const BroadIntegers values = BroadIntegers{} + inputs[token].words[word];
                for (int group = 0; group < GROUPS; ++group) {
                    BroadIntegers & dot = dots[token][group];
                    dot = in_register(add_products(dot, weights[group], values));
                }
            }
        }
        for (int token = 0; token < TOKENS; ++token) {
            for (int group = 0; group < GROUPS; ++group) {
                Broad & sum = sums[token][group];
                sum = add_block(sum, dots[token][group], panel->scales[group], inputs[token].scale);
            }
        }
    }
}

template <class Block>
void compute_rows(const Product<Block> & product, int64_t row, const Input * inputs,
                  int64_t first_token, int tokens) {
    static constexpr decltype(&multiply<1>) by_tokens[TILE] = {
        multiply<1>, multiply<2>, multiply<3>, multiply<4>};
    const int64_t blocks = product.blocks;
    Panel panels[SPAN];
    Broad sums[STRIP][GROUPS];
    std::memset(sums, 0, tokens * sizeof(sums[0]));
    // The next rows are fetched evenly over the work on these.
    const int tiles = (tokens + TILE - 1) / TILE;
    const int lines = ROWS * sizeof(Block) / (tiles * CACHE_LINE) + 1;
    for (int64_t first = 0; first < blocks; first += SPAN) {
        const int count = std::min<int64_t>(SPAN, blocks - first);
        for (int part = 0; part < ROWS / LANES; ++part) {
            const Block * rows = product.row(row + part * LANES) + first;
            for (int i = 0; i < count; ++i) {
                rearrange(panels[i], part, Column<Block>{ rows + i, product.weight_stride });
            }
        }
        auto ahead = reinterpret_cast<const char *>(product.row(row + ROWS) + ROWS * first);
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
void compute(const ggml_compute_params * params, const Product<Block> & product) {
    const int64_t blocks = product.blocks, bands = product.count_bands(ROWS);
    const int thread = params->ith, threads = params->nth;
    // ggml reserves this much work space, as it would quantise the inputs too.
    const auto quantised = static_cast<block_q8_0 *>(params->wdata);
    for (int64_t token = thread; token < product.tokens; token += threads) {
        quantize_row_q8_0(product.input(token), quantised + token * blocks, blocks * QK8_0);
    }
    ggml_barrier(params->threadpool);
    thread_local std::vector<Input> inputs;
    inputs.resize(std::max<size_t>(inputs.size(), STRIP * blocks));
    const int64_t end_band = bands * (thread + 1) / threads;
    for (int64_t first = 0; first < product.tokens; first += STRIP) {
        const int count = std::min<int64_t>(STRIP, product.tokens - first);
        for (int token = 0; token < count; ++token) {
            Input * to = &inputs[token / TILE * TILE * blocks + token % TILE];
            for (int64_t block = 0; block < blocks; ++block) {
                prepare(to[block * TILE], quantised[(first + token) * blocks + block]);
            }
        }
        for (int64_t band = bands * thread / threads; band < end_band; ++band) {
            compute_rows(product, product.first_row(band, ROWS), inputs.data(), first, count);
        }
    }
}

}  // namespace prompt
}  // namespace
