// The quickest exact dot product of signed bytes that the processor has, on 32-bit words.
//
// With VNNI a word is four bytes, of which the weights' must be unsigned: 128 is added to each, and
// what that adds to the sum is taken off in advance. Without, a word is two values of 16 bits.
#pragma once

#include "lanes.h"

namespace {

#if defined(__AVX512BW__) ? defined(__AVX512VNNI__) : defined(__AVXVNNI__)

constexpr int WORDS_OF_FOUR_BYTES = 1;

void weight_words(__m256i (&to)[1], __m256i bytes) { to[0] = bytes ^ _mm256_set1_epi8(-128); }
void input_words(__m256i (&to)[1], __m256i bytes) { to[0] = bytes; }

// From which the sum over these inputs starts.
int32_t first_sum(__m256i bytes) {
    const __m256i sums = _mm256_sad_epu8(bytes ^ _mm256_set1_epi8(-128), __m256i{});
    return -128 * (sums[0] + sums[1] + sums[2] + sums[3] - 32 * 128);
}

Integers add_products(Integers sums, Integers weights, Integers inputs) {
#ifdef __AVX512BW__
    return Integers(_mm256_dpbusd_epi32(__m256i(sums), __m256i(weights), __m256i(inputs)));
#else
    return Integers(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(inputs)));
#endif
}

Integers add_byte_products(Integers sums, __m256i weights, __m256i inputs) {
    return add_products(sums, Integers(weights), Integers(inputs));
}

#ifdef __AVX512BW__
BroadIntegers add_products(BroadIntegers sums, BroadIntegers weights, BroadIntegers inputs) {
    return BroadIntegers(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
}
#endif

#else

constexpr int WORDS_OF_FOUR_BYTES = 2;

// Of four bytes, the first and third make a word, and the second and fourth.
void weight_words(__m256i (&to)[2], __m256i bytes) {
    to[0] = _mm256_maddubs_epi16(_mm256_set1_epi16(1), bytes);
    to[1] = _mm256_srai_epi16(bytes, 8);
}

void input_words(__m256i (&to)[2], __m256i bytes) { weight_words(to, bytes); }

int32_t first_sum(__m256i) { return 0; }

Integers add_products(Integers sums, Integers weights, Integers inputs) {
    return sums + Integers(_mm256_madd_epi16(__m256i(weights), __m256i(inputs)));
}

// For weights that are used once: these are unsigned bytes up to 128, and the inputs signed ones.
Integers add_byte_products(Integers sums, __m256i weights, __m256i inputs) {
    const __m256i twos = _mm256_maddubs_epi16(weights, inputs);
    return add_products(sums, Integers(twos), Integers(_mm256_set1_epi16(1)));
}

#ifdef __AVX512BW__
BroadIntegers add_products(BroadIntegers sums, BroadIntegers weights, BroadIntegers inputs) {
    return sums + BroadIntegers(_mm512_madd_epi16(__m512i(weights), __m512i(inputs)));
}
#endif

#endif

}  // namespace
