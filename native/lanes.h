// Vectors of floats, on x86 with AVX2. Arithmetic uses plain operators.
//
// Our kernels give a token the same bits at every width of a batch, so each rounding is spelled
// out: the compiler may not fuse a product with a sum, and `fused` stands where that is wanted.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>
#include <utility>

// `Lanes` is for work that waits on memory. `Broad` is the widest that the processor has.
constexpr int LANES = 8;
#ifdef __AVX512BW__
constexpr int BROAD_LANES = 16;
#else
constexpr int BROAD_LANES = 8;
#endif
constexpr int CACHE_LINE = 64, PAGE = 4096;
// Zen 5 drops a fetch while its queue is full, so it gains from being asked for a line again.
// Zen 3 only loses by that. Each stands for the processors that have its width of vector.
constexpr bool REPEATS_FETCHES = BROAD_LANES == 16;

typedef float Lanes __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t Integers __attribute__((vector_size(4 * LANES), may_alias));
typedef float Broad __attribute__((vector_size(4 * BROAD_LANES), may_alias));
typedef int32_t BroadIntegers __attribute__((vector_size(4 * BROAD_LANES), may_alias));

// Subtracting zero changes no float, so the compiler leaves it out. Adding it would change -0.
inline Broad splat(float value) { return value - Broad{}; }
inline Lanes load(const float * from) { return _mm256_loadu_ps(from); }
inline void store(float * to, Lanes lanes) { _mm256_storeu_ps(to, lanes); }

// Lanes from `count` on are zero.
inline Broad load_broad(const float * from, int count = BROAD_LANES) {
    Broad lanes = {};
    std::memcpy(&lanes, from, count * sizeof(float));
    return lanes;
}

inline Lanes load_halves(const void * from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i *>(from)));
}

// a * b + c, rounded once.
inline Lanes fused(Lanes a, Lanes b, Lanes c) { return _mm256_fmadd_ps(a, b, c); }

#ifdef __AVX512BW__
inline Broad fused(Broad a, Broad b, Broad c) { return _mm512_fmadd_ps(a, b, c); }
inline Broad rounded(Broad x) { return _mm512_maskz_roundscale_ps(-1, x, _MM_FROUND_NO_EXC); }
inline void store(float * to, Broad lanes) { _mm512_storeu_ps(to, lanes); }
inline bool is_any_above(Broad a, Broad b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
#else
inline Broad rounded(Broad x) { return _mm256_round_ps(x, _MM_FROUND_NO_EXC); }
inline bool is_any_above(Broad a, Broad b) { return _mm256_movemask_ps(Broad(a > b)); }
#endif

// Has the compiler put a vector in a register, here. Left alone, it loads one again for each use,
// and reorders sums of integers until they overflow the registers.
template <class Vector>
[[gnu::always_inline]] inline Vector in_register(Vector vector) {
    asm("" : "+v"(vector));
    return vector;
}

template <class Body, int... INDICES>
[[gnu::always_inline]] inline void for_indices(Body body, std::integer_sequence<int, INDICES...>) {
    (body(INDICES), ...);
}

#define INLINED __attribute__((always_inline))

// A loop from 0 to COUNT. GCC unrolls one of its own too late to keep its arrays in registers.
template <int COUNT, class Body>
[[gnu::always_inline]] inline void unrolled(Body body) {
    for_indices(body, std::make_integer_sequence<int, COUNT>());
}

// Where `a` is NaN, `b`.
inline Broad larger(Broad a, Broad b) { return a > b ? a : b; }
