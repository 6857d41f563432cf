// Q8_0 weights times tokens, on x86 with AVX2. What it does not cover goes to ggml.
//
// For up to three tokens the time goes to waiting for memory, so several rows are read at once. For
// more, it goes to arithmetic. ggml spreads a block of one row over a vector, and converts and
// scales after every 32 products; here each row has a lane, and that comes after every 256.

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"
#include "ggml-cpu-impl.h"
#include "llamafile/sgemm.h"

extern "C" decltype(llamafile_sgemm) puna_matmul;

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && !defined(_MSC_VER)

#include <algorithm>
#include <vector>

#include "lanes.h"

namespace {

// These processors may have cores of two speeds, and for one token ggml balances the work.
#if defined(__AVXVNNI__) && !defined(__AVX512F__)
constexpr int FEWEST_TOKENS = 2;
#else
constexpr int FEWEST_TOKENS = 1;
#endif
constexpr int STREAMS = 4;  // rows, far apart, that are read at once
constexpr int LEAD = 512;  // bytes by which each is fetched ahead
constexpr int GROUPS = 2;  // of rows, a vector each
constexpr int ROWS = GROUPS * LANES;
constexpr int TILE = 4;  // tokens whose sums are in registers together
constexpr int SPAN = 16;  // blocks of a row that are rearranged together, in the fastest cache
constexpr int STRIP = 64;  // tokens that are widened together, in the next cache
constexpr int PAIRS = QK8_0 / 2;

// One block of each of ROWS rows. A lane has two of its row's values, as 16 bits each.
struct Panel {
    __m256i pairs[PAIRS][GROUPS];
    Lanes scales[GROUPS];
};

// One block of a token, paired as in a Panel.
struct Wide {
    int32_t pairs[PAIRS];
    float scale;
};

__m256i bytes_of(const block_q8_0 & block) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i *>(block.qs));
}

Lanes scale_of(const block_q8_0 & block) { return _mm256_cvtph_ps(_mm_set1_epi16(block.d)); }

// Of two blocks, summed in fours.
Lanes products(const block_q8_0 & weight, const block_q8_0 & input) {
    const __m256i bytes = bytes_of(weight);
    const __m256i twos =
        _mm256_maddubs_epi16(_mm256_abs_epi8(bytes), _mm256_sign_epi8(bytes_of(input), bytes));
    const __m256i fours = _mm256_madd_epi16(twos, _mm256_set1_epi16(1));
    return _mm256_cvtepi32_ps(fours) * (scale_of(weight) * scale_of(input));
}

// Of four bytes, the first and third make a pair, and the second and fourth.
__m256i even_bytes(__m256i bytes) { return _mm256_srai_epi16(_mm256_slli_epi16(bytes, 8), 8); }
__m256i odd_bytes(__m256i bytes) { return _mm256_srai_epi16(bytes, 8); }

void widen(Wide & to, const block_q8_0 & block) {
    const __m256i bytes = bytes_of(block);
    _mm256_storeu_si256(reinterpret_cast<__m256i *>(to.pairs), even_bytes(bytes));
    _mm256_storeu_si256(reinterpret_cast<__m256i *>(to.pairs + PAIRS / 2), odd_bytes(bytes));
    to.scale = _cvtsh_ss(block.d);
}

// Transposes one block of LANES rows, which are `stride` blocks apart, four bytes at a time.
void rearrange(Panel & to, int group, const block_q8_0 * rows, int64_t stride) {
    for (int half = 0; half < 2; ++half) {
        const auto part = [&](int row) {
            return _mm_loadu_si128(reinterpret_cast<const __m128i *>(rows[row * stride].qs) + half);
        };
        __m256i in[4];
        for (int row = 0; row < 4; ++row) {
            in[row] = _mm256_inserti128_si256(_mm256_castsi128_si256(part(row)), part(row + 4), 1);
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
            to.pairs[4 * half + i][group] = even_bytes(out[i]);
            to.pairs[4 * half + i + PAIRS / 2][group] = odd_bytes(out[i]);
        }
    }
    const auto scale = [&](int row) { return static_cast<short>(rows[row * stride].d); };
    to.scales[group] = _mm256_cvtph_ps(_mm_setr_epi16(
        scale(0), scale(1), scale(2), scale(3), scale(4), scale(5), scale(6), scale(7)));
}

// Adds the products of `count` panels and TOKENS tokens to `sums`.
// Beside each panel, `lines` more cache lines are fetched from `ahead` on.
template <int TOKENS>
void multiply(Lanes (*sums)[GROUPS], const Panel * panels, const Wide * wides, int count,
              const char * ahead, int lines) {
    for (const Panel * panel = panels; panel < panels + count; ++panel, wides += TILE) {
        for (int line = 0; line < lines; ++line, ahead += CACHE_LINE) {
            _mm_prefetch(ahead, _MM_HINT_T1);
        }
        __m256i dots[TOKENS][GROUPS] = {};
#pragma GCC unroll 16
        for (int pair = 0; pair < PAIRS; ++pair) {
            for (int token = 0; token < TOKENS; ++token) {
                const __m256i values = _mm256_set1_epi32(wides[token].pairs[pair]);
                for (int group = 0; group < GROUPS; ++group) {
                    __m256i & dot = dots[token][group];
                    const __m256i weights = panel->pairs[pair][group];
                    dot = _mm256_add_epi32(dot, _mm256_madd_epi16(weights, values));
                    asm("" : "+x"(dot));  // or the sums are reordered, and overflow the registers
                }
            }
        }
        for (int token = 0; token < TOKENS; ++token) {
            for (int group = 0; group < GROUPS; ++group) {
                const Lanes scales = panel->scales[group] * wides[token].scale;
                sums[token][group] += _mm256_cvtepi32_ps(dots[token][group]) * scales;
            }
        }
    }
}

struct Product {
    const block_q8_0 * weights;
    const block_q8_0 * inputs;
    float * outputs;
    int64_t blocks, weight_stride, input_stride, output_stride;

    void compute(int64_t first_row, int64_t end_row, int64_t tokens) const {
        switch (tokens) {
            case 1: return stream<1>(first_row, end_row);
            case 2: return stream<2>(first_row, end_row);
            case 3: return stream<3>(first_row, end_row);
            default: return compute_wide(first_row, end_row, tokens);
        }
    }

    void compute_wide(int64_t first_row, int64_t end_row, int64_t tokens) const {
        thread_local std::vector<Wide> wides;
        wides.resize(std::max<size_t>(wides.size(), STRIP * blocks));
        for (int64_t first = 0; first < tokens; first += STRIP) {
            const int count = std::min<int64_t>(STRIP, tokens - first);
            for (int token = 0; token < count; ++token) {
                Wide * to = &wides[token / TILE * TILE * blocks + token % TILE];
                for (int64_t block = 0; block < blocks; ++block) {
                    widen(to[block * TILE], inputs[(first + token) * input_stride + block]);
                }
            }
            for (int64_t row = first_row; row < end_row; row += ROWS) {
                compute_rows(row, wides.data(), first, count);
            }
        }
    }

    void compute_rows(int64_t row, const Wide * wides, int64_t first_token, int tokens) const {
        static constexpr decltype(&multiply<1>) by_tokens[TILE] = {
            multiply<1>, multiply<2>, multiply<3>, multiply<4>};
        Panel panels[SPAN];
        Lanes sums[STRIP][GROUPS];
        std::fill_n(sums[0], tokens * GROUPS, Lanes{});
        const block_q8_0 * rows = weights + row * weight_stride;
        // The next rows are fetched evenly over the work on these.
        const int tiles = (tokens + TILE - 1) / TILE;
        const int lines = ROWS * sizeof(block_q8_0) / (tiles * CACHE_LINE) + 1;
        for (int64_t first = 0; first < blocks; first += SPAN) {
            const int count = std::min<int64_t>(SPAN, blocks - first);
            for (int i = 0; i < count; ++i) {
                for (int group = 0; group < GROUPS; ++group) {
                    const block_q8_0 * column = rows + group * LANES * weight_stride + first + i;
                    rearrange(panels[i], group, column, weight_stride);
                }
            }
            auto ahead = reinterpret_cast<const char *>(rows + ROWS * (weight_stride + first));
            for (int token = 0; token < tokens; token += TILE) {
                const Wide * tile = wides + token * blocks + first * TILE;
                const auto multiply_tile = by_tokens[std::min(TILE, tokens - token) - 1];
                multiply_tile(sums + token, panels, tile, count, ahead, lines);
                ahead += count * lines * CACHE_LINE;
            }
        }
        for (int token = 0; token < tokens; ++token) {
            float * output = outputs + (first_token + token) * output_stride + row;
            for (int group = 0; group < GROUPS; ++group) {
                store(output + group * LANES, sums[token][group]);
            }
        }
    }

    template <int TOKENS>
    void stream(int64_t first_row, int64_t end_row) const {
        const int64_t apart = (end_row - first_row) / STREAMS;
        for (int64_t row = first_row; row < first_row + apart; ++row) {
            Lanes sums[STREAMS][TOKENS] = {};
            for (int64_t block = 0; block < blocks; ++block) {
                for (int i = 0; i < STREAMS; ++i) {
                    const block_q8_0 & weight = weights[(row + i * apart) * weight_stride + block];
                    _mm_prefetch(reinterpret_cast<const char *>(&weight) + LEAD, _MM_HINT_T0);
                    for (int token = 0; token < TOKENS; ++token) {
                        sums[i][token] += products(weight, inputs[token * input_stride + block]);
                    }
                }
            }
            for (int i = 0; i < STREAMS; ++i) {
                for (int token = 0; token < TOKENS; ++token) {
                    outputs[token * output_stride + row + i * apart] = total(sums[i][token]);
                }
            }
        }
    }
};

}  // namespace

#define PUNA_HAS_MATMUL
#endif

bool puna_matmul(const ggml_compute_params * params, int64_t rows, int64_t tokens, int64_t blocks,
                 const void * weights, int64_t weight_stride, const void * inputs,
                 int64_t input_stride, void * outputs, int64_t output_stride, int weight_type,
                 int input_type, int output_type) {
#ifdef PUNA_HAS_MATMUL
    if (weight_type == GGML_TYPE_Q8_0 && input_type == GGML_TYPE_Q8_0 &&
        output_type == GGML_TYPE_F32 && tokens >= FEWEST_TOKENS && rows % ROWS == 0) {
        const Product product{
            static_cast<const block_q8_0 *>(weights), static_cast<const block_q8_0 *>(inputs),
            static_cast<float *>(outputs), blocks, weight_stride, input_stride, output_stride};
        const auto share = [&](int thread) { return rows / ROWS * thread / params->nth * ROWS; };
        product.compute(share(params->ith), share(params->ith + 1), tokens);
        return true;
    }
#endif
    return llamafile_sgemm(params, rows, tokens, blocks, weights, weight_stride, inputs,
                           input_stride, outputs, output_stride, weight_type, input_type,
                           output_type);
}
