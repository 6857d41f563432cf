// Vectors of floats, on x86 with AVX2. Arithmetic uses plain operators.
#pragma once

#include <immintrin.h>

#include <cstdint>

// `Lanes` is for work that waits on memory. `Broad` is the widest that the processor has.
constexpr int LANES = 8;
#ifdef __AVX512BW__
constexpr int BROAD_LANES = 16;
#else
constexpr int BROAD_LANES = 8;
#endif
constexpr int CACHE_LINE = 64;

using Lanes = __m256;
typedef float Broad __attribute__((vector_size(4 * BROAD_LANES), may_alias));
typedef int32_t BroadIntegers __attribute__((vector_size(4 * BROAD_LANES), may_alias));

inline Lanes splat(float value) { return _mm256_set1_ps(value); }
inline Lanes load(const float * from) { return _mm256_loadu_ps(from); }
inline void store(float * to, Lanes lanes) { _mm256_storeu_ps(to, lanes); }

// Where `a` is NaN, `b`.
template <class Vector>
Vector larger(Vector a, Vector b) {
    return a > b ? a : b;
}

inline Lanes load_halves(const void * from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i *>(from)));
}

inline float largest(Lanes lanes) {
    lanes = larger(lanes, _mm256_permute2f128_ps(lanes, lanes, 1));
    lanes = larger(lanes, _mm256_permute_ps(lanes, 0x4e));
    return larger(lanes, _mm256_permute_ps(lanes, 0xb1))[0];
}

inline float total(Lanes lanes) {
    lanes += _mm256_permute2f128_ps(lanes, lanes, 1);
    lanes += _mm256_permute_ps(lanes, 0x4e);
    return lanes[0] + lanes[1];
}

// Within each half: the sums of that half of v[0] to v[3].
inline Lanes fold_four(const Lanes * v) {
    const Lanes ab = _mm256_unpacklo_ps(v[0], v[1]) + _mm256_unpackhi_ps(v[0], v[1]);
    const Lanes cd = _mm256_unpacklo_ps(v[2], v[3]) + _mm256_unpackhi_ps(v[2], v[3]);
    return _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
}

// Lane i is the sum of the lanes of v[i].
inline Lanes totals(const Lanes * v) {
    const Lanes low = fold_four(v), high = fold_four(v + 4);
    return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
}

// e to the x, within 3e-6. NaN stays NaN. It is 0 below -40, so that no product becomes a slow
// denormal, and stops growing at 40.
template <class Vector>
Vector exponential(Vector x) {
    using Integers = decltype(x < x);
    const Integers is_negligible = x < -40.0f;
    x = is_negligible ? Vector{} : x > 40.0f ? Vector{} + 40.0f : x;
    // Adding 1.5 * 2^23 rounds a float to a whole number, and leaves that in its lowest bits.
    const Integers power = Integers(x * 1.44269504f + 0x1.8p23f) - 0x4b400000;
    const Vector r = x - __builtin_convertvector(power, Vector) * 0.69314718f;
    const Vector high = r * (r * (r * (1 / 720.0f) + 1 / 120.0f) + 1 / 24.0f) + 1 / 6.0f;
    const Vector series = r * (r * (r * high + 0.5f) + 1.0f) + 1.0f;
    return is_negligible ? Vector{} : series * Vector((power + 127) << 23);
}
