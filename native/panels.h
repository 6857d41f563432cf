// A block of weights and a block of inputs, as the quantised kernel multiplies them.
//
// Each block of weights has a lane. So no sum goes across a vector, and a scale costs one operation
// for a whole vector of blocks.
#pragma once

#include <algorithm>
#include <cstring>

#include "blocks.h"

namespace {

constexpr int PARTS = 2;  // of a band, a vector of rows each

// How the products of a type are summed on this processor.
template <class T>
struct Summing {
    // Without VNNI, products are added in the halves of a word, unless the weights are too wide.
    static constexpr bool IS_WIDE = !HAS_VNNI && T::REACH > 32;
    static constexpr bool IS_IN_HALVES = !HAS_VNNI && !IS_WIDE;
    // A run is summed before its scale applies. It is a group, or as much as 16 bits can hold.
    static constexpr bool OVERFLOWS = IS_IN_HALVES && T::GROUP / 2 * T::REACH * 127 > INT16_MAX;
    static constexpr int RUN = OVERFLOWS ? T::GROUP / 2 : T::GROUP, RUNS = T::SIZE / RUN;
    static constexpr int ZERO = IS_WIDE ? 0 : T::ZERO;
    static constexpr int MIN_PAIRS = T::HAS_MINS ? T::SIZE / T::GROUP / 2 : 0;

    static Words as_multiplied(Words four) { return IS_WIDE ? four ^ T::ZERO * EACH_BYTE : four; }

    static Words add_products(Words dot, Words weights, Words inputs) {
        const auto add = IS_WIDE ? add_wide_products : add_byte_products;
        return in_register(add(dot, weights, inputs));
    }
};

// All but the values of a vector of blocks.
template <class T>
struct Scales {
    using S = Summing<T>;
    Broad scale, min_scale;
    Words factors[S::RUNS + S::MIN_PAIRS];  // the runs' scales, and then pairs of mins

    void set_group_scale(int group, Words its) {
        constexpr int RUNS = T::GROUP / S::RUN;
        const Words factor = S::IS_IN_HALVES ? its << 16 | (its & 0xffff) : its;
        unrolled<RUNS>([&](int run) INLINED { factors[group * RUNS + run] = factor; });
    }

    // The first and third make a pair, and the second and fourth.
    void set_four_mins(int group, Words bytes) {
        factors[S::RUNS + group / 2] = bytes & 0xff00ff;
        factors[S::RUNS + group / 2 + 1] = bytes >> 8 & 0xff00ff;
    }

    // The block's integer sum, after one more run's.
    Words add_run(Words total, Words dot, int run) const {
        const Words factor = T::HAS_GROUPS ? factors[run] : Words{} + 0x10001;
        if constexpr (S::IS_IN_HALVES) {
            return add_half_products(total, dot, factor);
        }
        return T::HAS_GROUPS ? total + dot * factor : dot;
    }

    // The block's product, before the input's scale. `sums` gives a pair of the input's.
    template <class Sums>
    Broad scaled(Words total, Sums sums) const {
        const Broad products = as_floats(total) * scale;
        if constexpr (T::HAS_MINS) {
            Words mins{};
            unrolled<S::MIN_PAIRS>([&](int pair) INLINED {
                mins = add_half_products(mins, factors[S::RUNS + pair], sums(pair));
            });
            return fused(as_floats(mins), -min_scale, products);
        }
        return products;
    }
};

// One block of a vector of rows.
template <class T>
struct Panel : Scales<T> {
    Words values[T::SIZE / 4];

    void set_values(int index, Words four) { values[index / 4] = Summing<T>::as_multiplied(four); }
};

// One block of a token, rounded to signed bytes.
template <class T>
struct Input {
    using S = Summing<T>;
    uint32_t values[T::SIZE / 4];
    float scale;
    // Where each run's sum starts, so that ZERO comes off. With mins, pairs of the groups' sums.
    uint32_t sums[T::HAS_MINS ? S::MIN_PAIRS : S::RUNS];

    explicit Input(const float * from) {
        // As integers, a NaN is the largest, and so it reaches the scale.
        __m256i sizes{};
        for (int i = 0; i < T::SIZE; i += LANES) {
            sizes = _mm256_max_epi32(sizes, __m256i(Integers(load(from + i)) & 0x7fffffff));
        }
        sizes = _mm256_max_epi32(sizes, _mm256_permute2x128_si256(sizes, sizes, 1));
        sizes = _mm256_max_epi32(sizes, _mm256_shuffle_epi32(sizes, 0x4e));
        const float largest = Lanes(_mm256_max_epi32(sizes, _mm256_shuffle_epi32(sizes, 0xb1)))[0];
        const float inverse = largest > 1e-30f ? 127 / largest : 0;
        scale = largest / 127;
        for (int first = 0; first < T::SIZE; first += 32) {
            const auto eight = [&](int i) {
                return _mm256_cvtps_epi32(load(from + first + i) * inverse);
            };
            const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(eight(0), eight(8)),
                                                      _mm256_packs_epi32(eight(16), eight(24)));
            const __m256i bytes =
                _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            std::memcpy(values + first / 4, &bytes, sizeof(bytes));
            set_sums(first, bytes);
        }
    }

  private:
    void set_sums(int first, __m256i bytes) {
        // Each half of a word gathers the inputs that it will multiply.
        __m256i halves = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
        halves = _mm256_add_epi16(halves, _mm256_shuffle_epi32(halves, 0x4e));
        halves = _mm256_add_epi16(halves, _mm256_shuffle_epi32(halves, 0xb1));
        constexpr int SIZE = T::HAS_MINS ? T::GROUP : S::RUN;
        if constexpr (SIZE == 32) {
            halves = _mm256_add_epi16(halves, _mm256_permute2x128_si256(halves, halves, 1));
        }
        const __m256i factor = _mm256_set1_epi16(T::HAS_MINS ? 1 : -S::ZERO);
        const __m256i wholes = _mm256_madd_epi16(halves, factor);
        for (int offset = 0; offset < 32; offset += SIZE) {
            const int index = (first + offset) / SIZE;
            if constexpr (T::HAS_MINS) {
                const int16_t sum = Integers(wholes)[offset / 4];
                char * pair = reinterpret_cast<char *>(sums + index / 4 * 2 + index % 2);
                std::memcpy(pair + (index & 2), &sum, sizeof(sum));
            } else {
                const __m256i each_half = _mm256_mullo_epi16(halves, factor);
                sums[index] = Integers(S::IS_IN_HALVES ? each_half : wholes)[offset / 4];
            }
        }
    }
};

}  // namespace
