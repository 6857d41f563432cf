// The quickest exact dot product of signed bytes that the processor has, on 32-bit words.
//
// With VNNI a word is four bytes, of which the weights' must be unsigned: 128 is added to each, and
// what that adds to the sum is taken off in advance. Without, a word is two values of 16 bits.
#pragma once

#include "lanes.h"

namespace {

typedef long long Register __attribute__((vector_size(sizeof(Broad))));  // as intrinsics want it

#if defined(__AVX512BW__) ? defined(__AVX512VNNI__) : defined(__AVXVNNI__)

constexpr int WORDS_OF_FOUR_BYTES = 1;

void weight_words(__m256i (&to)[1], __m256i bytes) { to[0] = bytes ^ _mm256_set1_epi8(-128); }
void input_words(__m256i (&to)[1], __m256i bytes) { to[0] = bytes; }

// From which the sum over these inputs starts.
int32_t first_sum(__m256i bytes) {
    const __m256i sums = _mm256_sad_epu8(bytes ^ _mm256_set1_epi8(-128), __m256i{});
    return -128 * (sums[0] + sums[1] + sums[2] + sums[3] - 32 * 128);
}

BroadIntegers add_products(BroadIntegers sums, BroadIntegers weights, BroadIntegers inputs) {
#ifdef __AVX512BW__
    return BroadIntegers(_mm512_dpbusd_epi32(Register(sums), Register(weights), Register(inputs)));
#else
    return BroadIntegers(
        _mm256_dpbusd_avx_epi32(Register(sums), Register(weights), Register(inputs)));
#endif
}

#else

constexpr int WORDS_OF_FOUR_BYTES = 2;

// Of four bytes, the first and third make a word, and the second and fourth.
void weight_words(__m256i (&to)[2], __m256i bytes) {
    to[0] = _mm256_srai_epi16(_mm256_slli_epi16(bytes, 8), 8);
    to[1] = _mm256_srai_epi16(bytes, 8);
}

void input_words(__m256i (&to)[2], __m256i bytes) { weight_words(to, bytes); }

int32_t first_sum(__m256i) { return 0; }

BroadIntegers add_products(BroadIntegers sums, BroadIntegers weights, BroadIntegers inputs) {
#ifdef __AVX512BW__
    return sums + BroadIntegers(_mm512_madd_epi16(Register(weights), Register(inputs)));
#else
    return sums + BroadIntegers(_mm256_madd_epi16(Register(weights), Register(inputs)));
#endif
}

#endif

}  // namespace
