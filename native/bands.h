// Products of float matrices, of which one lies across the lanes of a few vectors.
//
// No sum goes across a vector. Each takes its terms one by one and in order, so it has the same
// bits whichever matrix lies across the lanes, and however the work is cut.
#pragma once

#include "lanes.h"

namespace {

constexpr int VECTORS = 2;
constexpr int BAND = VECTORS * BROAD_LANES;
constexpr int DEPTH = BROAD_LANES / 2;  // bands of sums that are in registers together

union Band {
    Broad vectors[VECTORS];
    float lanes[BAND];
};

// The matrix whose numbers are taken one at a time.
struct Factors {
    const float * data;
    int64_t i_step, j_step;

    float at(int i, int j) const { return data[i * i_step + j * j_step]; }
    Factors from(int i, int j) const { return { data + i * i_step + j * j_step, i_step, j_step }; }
};

const Band ONES = { { Broad{} + 1.0f, Broad{} + 1.0f } };  // the fade that changes nothing

// to[i] = to[i] * fade + the sum over j of factors.at(i, j) * bands[j], for each i below COUNT.
// Without a fade, `to` is only written.
template <int COUNT, class Factors>
[[gnu::always_inline]] inline void multiply_some(Band * to, const Band * fade, Factors factors,
                                                 const Band * bands, int j_count) {
    Broad sums[COUNT][VECTORS];
    for (int i = 0; i < COUNT; ++i) {
        for (int v = 0; v < VECTORS; ++v) {
            sums[i][v] = fade ? to[i].vectors[v] * fade->vectors[v] : Broad{};
        }
    }
#pragma GCC unroll 2
    for (int j = 0; j < j_count; ++j) {
        Broad band[VECTORS];
        for (int v = 0; v < VECTORS; ++v) {
            band[v] = in_register(bands[j].vectors[v]);
        }
        for (int i = 0; i < COUNT; ++i) {
            for (int v = 0; v < VECTORS; ++v) {
                sums[i][v] = fused(band[v], splat(factors.at(i, j)), sums[i][v]);
            }
        }
    }
    for (int i = 0; i < COUNT; ++i) {
        for (int v = 0; v < VECTORS; ++v) {
            to[i].vectors[v] = sums[i][v];
        }
    }
}

// The same for each i below `i_count`.
template <int COUNT = DEPTH, class Factors = ::Factors>
[[gnu::always_inline]] inline void multiply(Band * to, int i_count, const Band * fade,
                                            Factors factors, const Band * bands, int j_count) {
    int i = 0;
    for (; i + COUNT <= i_count; i += COUNT) {
        multiply_some<COUNT>(to + i, fade, factors.from(i, 0), bands, j_count);
    }
    if constexpr (COUNT > 1) {
        multiply<COUNT - 1>(to + i, i_count - i, fade, factors.from(i, 0), bands, j_count);
    }
}

// Fills LANES bands with as many columns of 16-bit floats. `row_of` gives each lane's.
template <bool IS_BF16 = false, class RowOf>
[[gnu::always_inline]] inline void transpose_halves(Band * to, RowOf row_of) {
    for (int first = 0; first < BAND; first += 2 * LANES) {
        const auto rows = [&](int i) {
            return _mm256_loadu2_m128i(reinterpret_cast<const __m128i *>(row_of(first + LANES + i)),
                                       reinterpret_cast<const __m128i *>(row_of(first + i)));
        };
        __m256i twos[LANES], fours[LANES];
        for (int i = 0; i < LANES; i += 2) {
            twos[i] = _mm256_unpacklo_epi16(rows(i), rows(i + 1));
            twos[i + 1] = _mm256_unpackhi_epi16(rows(i), rows(i + 1));
        }
        for (int i = 0; i < LANES; i += 2) {
            const int low = i / 4 * 4 + i % 4 / 2;
            fours[i] = _mm256_unpacklo_epi32(twos[low], twos[low + 2]);
            fours[i + 1] = _mm256_unpackhi_epi32(twos[low], twos[low + 2]);
        }
        for (int i = 0; i < LANES; ++i) {
            const __m256i low = fours[i / 2], high = fours[i / 2 + 4];
            const __m256i column =
                i % 2 ? _mm256_unpackhi_epi64(low, high) : _mm256_unpacklo_epi64(low, high);
#ifdef __AVX512BW__
            to[i].vectors[first / BROAD_LANES] =
                IS_BF16 ? Broad(BroadIntegers(_mm512_maskz_cvtepu16_epi32(-1, column)) << 16)
                        : Broad(_mm512_maskz_cvtph_ps(-1, column));
#else
            const auto widened = [](__m128i halves) {
                return IS_BF16 ? Broad(BroadIntegers(_mm256_cvtepu16_epi32(halves)) << 16)
                               : Broad(_mm256_cvtph_ps(halves));
            };
            to[i].vectors[0] = widened(_mm256_castsi256_si128(column));
            to[i].vectors[1] = widened(_mm256_extracti128_si256(column, 1));
#endif
        }
    }
}

// The same for 32-bit floats.
template <class RowOf>
[[gnu::always_inline]] inline void transpose_floats(Band * to, RowOf row_of) {
    for (int first = 0; first < BAND; first += LANES) {
        Lanes twos[LANES], fours[LANES];
        for (int i = 0; i < LANES; i += 2) {
            const Lanes a = load(row_of(first + i)), b = load(row_of(first + i + 1));
            twos[i] = _mm256_unpacklo_ps(a, b);
            twos[i + 1] = _mm256_unpackhi_ps(a, b);
        }
        for (int i = 0; i < LANES; i += 2) {
            const int low = i / 4 * 4 + i % 4 / 2;
            fours[i] = _mm256_shuffle_ps(twos[low], twos[low + 2], 0x44);
            fours[i + 1] = _mm256_shuffle_ps(twos[low], twos[low + 2], 0xee);
        }
        for (int i = 0; i < LANES / 2; ++i) {
            store(to[i].lanes + first, _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20));
            store(to[i + 4].lanes + first, _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31));
        }
    }
}

}  // namespace
