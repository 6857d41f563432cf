// Eight floats at a time, with AVX2. Arithmetic uses plain operators.
#pragma once

#include <immintrin.h>

using Lanes = __m256;
constexpr int LANES = 8;
constexpr int CACHE_LINE = 64;

inline Lanes splat(float value) { return _mm256_set1_ps(value); }
inline Lanes load(const float * from) { return _mm256_loadu_ps(from); }
inline void store(float * to, Lanes lanes) { _mm256_storeu_ps(to, lanes); }
inline Lanes larger(Lanes a, Lanes b) { return _mm256_max_ps(a, b); }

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
inline Lanes exponential(Lanes x) {
    const Lanes matters = _mm256_cmp_ps(x, splat(-40), _CMP_NLT_UQ);
    x = _mm256_min_ps(splat(40), _mm256_and_ps(x, matters));
    const __m256i power = _mm256_cvtps_epi32(x * 1.44269504f);
    const Lanes r = x - _mm256_cvtepi32_ps(power) * 0.69314718f;
    const Lanes high = r * (r * (r * (1 / 720.0f) + 1 / 120.0f) + 1 / 24.0f) + 1 / 6.0f;
    const Lanes series = r * (r * (r * high + 0.5f) + 1.0f) + 1.0f;
    const __m256i bits = _mm256_slli_epi32(_mm256_add_epi32(power, _mm256_set1_epi32(127)), 23);
    return _mm256_and_ps(series * _mm256_castsi256_ps(bits), matters);
}
