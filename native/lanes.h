// The few vector operations that differ between AVX-512 and AVX2. Arithmetic uses plain operators.
#pragma once

#include <immintrin.h>

#if defined(__AVX512F__) && defined(__AVX512DQ__)

using Lanes = __m512;

inline Lanes splat(float value) { return _mm512_set1_ps(value); }
inline Lanes load(const float * from) { return _mm512_loadu_ps(from); }
inline void store(float * to, Lanes lanes) { _mm512_storeu_ps(to, lanes); }
inline Lanes larger(Lanes a, Lanes b) { return _mm512_max_ps(a, b); }
inline float largest(Lanes lanes) { return _mm512_reduce_max_ps(lanes); }
inline float total(Lanes lanes) { return _mm512_reduce_add_ps(lanes); }

inline Lanes load_halves(const char * from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i *>(from)));
}

// Within each 128 bits: the sums of a, b, c and d.
inline Lanes fold_four(const Lanes * v) {
    const Lanes ab = _mm512_unpacklo_ps(v[0], v[1]) + _mm512_unpackhi_ps(v[0], v[1]);
    const Lanes cd = _mm512_unpacklo_ps(v[2], v[3]) + _mm512_unpackhi_ps(v[2], v[3]);
    return _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
}

inline Lanes fold_quarters(Lanes a, Lanes b) {
    return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xdd);
}

// Lane i is the sum of the lanes of v[i].
inline Lanes totals(const Lanes * v) {
    return fold_quarters(
        fold_quarters(fold_four(v), fold_four(v + 4)),
        fold_quarters(fold_four(v + 8), fold_four(v + 12)));
}

#else

using Lanes = __m256;

inline Lanes splat(float value) { return _mm256_set1_ps(value); }
inline Lanes load(const float * from) { return _mm256_loadu_ps(from); }
inline void store(float * to, Lanes lanes) { _mm256_storeu_ps(to, lanes); }
inline Lanes larger(Lanes a, Lanes b) { return _mm256_max_ps(a, b); }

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

inline Lanes load_halves(const char * from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i *>(from)));
}

// Within each 128 bits: the sums of a, b, c and d.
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

#endif

constexpr int LANES = sizeof(Lanes) / sizeof(float);
