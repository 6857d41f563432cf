// Vectors of 32-bit words, and the quickest exact dot products of their bytes.
#pragma once

#include "lanes.h"

#ifdef __AVX512BW__
#define PUNA_BROAD(name) _mm512_##name
#else
#define PUNA_BROAD(name) _mm256_##name
#endif

namespace {

typedef uint32_t Words __attribute__((vector_size(sizeof(Broad)), may_alias));
typedef long long Register __attribute__((vector_size(sizeof(Broad)), may_alias));

constexpr uint32_t EACH_BYTE = 0x01010101;

// `count` bits of each word from bit `first` on, and the same of each byte.
inline Words bits(Words words, int first, int count) { return words >> first & ((1 << count) - 1); }
inline Words byte_bits(Words words, int first, int count) {
    return words >> first & ((1 << count) - 1) * EACH_BYTE;
}

// The same bits of each byte, moved to start at bit `place`.
inline Words moved_bits(Words words, int first, int count, int place) {
    const Words moved = first < place ? words << (place - first) : words >> (first - place);
    return moved & (((1 << count) - 1) << place) * EACH_BYTE;
}

inline Words signed_byte(Words words, int index) {
    return Words(BroadIntegers(words << (24 - 8 * index)) >> 24);
}

inline Broad as_floats(Words words) { return __builtin_convertvector(BroadIntegers(words), Broad); }

// The 16-bit float in the low half of each word, or in the high one.
inline Broad half_of(Words words, int index) {
#ifdef __AVX512BW__
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(Register(words >> 16 * index)));
#else
    const __m256i halves = Register(bits(words, 16 * index, 16));
    return _mm256_cvtph_ps(
        _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
#endif
}

// Each byte, which is below 16, replaced by that entry of the table plus `zero`.
inline Words look_up(Words indices, const int8_t (&table)[16], int8_t zero) {
    const __m128i entries = _mm_add_epi8(_mm_loadu_si128(reinterpret_cast<const __m128i *>(table)),
                                         _mm_set1_epi8(zero));
#ifdef __AVX512BW__
    const Register tables = _mm512_broadcast_i32x4(entries);
#else
    const Register tables = _mm256_broadcastsi128_si256(entries);
#endif
    return Words(PUNA_BROAD(shuffle_epi8)(tables, Register(indices)));
}

#if defined(__AVX512BW__) ? defined(__AVX512VNNI__) : defined(__AVXVNNI__)

constexpr bool HAS_VNNI = true;

#ifdef __AVX512BW__
#define PUNA_VNNI(name) _mm512_##name##_epi32
#else
#define PUNA_VNNI(name) _mm256_##name##_avx_epi32
#endif

// Adds the products of unsigned and signed bytes, four to each word.
inline Words add_byte_products(Words sums, Words weights, Words inputs) {
    return Words(PUNA_VNNI(dpbusd)(Register(sums), Register(weights), Register(inputs)));
}

// Adds the products of signed 16-bit halves, two to each word.
inline Words add_half_products(Words sums, Words a, Words b) {
    return Words(PUNA_VNNI(dpwssd)(Register(sums), Register(a), Register(b)));
}

#else

constexpr bool HAS_VNNI = false;

// Here each half of a word is a sum of its own, which may wrap around and come back.
inline Words add_byte_products(Words sums, Words weights, Words inputs) {
    const Register twos = PUNA_BROAD(maddubs_epi16)(Register(weights), Register(inputs));
    return Words(PUNA_BROAD(add_epi16)(Register(sums), twos));
}

inline Words add_half_products(Words sums, Words a, Words b) {
    return sums + Words(PUNA_BROAD(madd_epi16)(Register(a), Register(b)));
}

#endif

// Without VNNI, for signed weights of eight bits, whose products fill a half two at a time.
inline Words add_wide_products(Words sums, Words weights, Words inputs) {
    const Register sizes = PUNA_BROAD(abs_epi8)(Register(weights));
#ifdef __AVX512BW__
    const __mmask64 is_negative = _mm512_movepi8_mask(Register(weights));
    const Register with_signs =
        _mm512_mask_sub_epi8(Register(inputs), is_negative, Register{}, Register(inputs));
#else
    const Register with_signs = _mm256_sign_epi8(Register(inputs), Register(weights));
#endif
    const Words twos = Words(PUNA_BROAD(maddubs_epi16)(sizes, with_signs));
    return add_half_products(sums, twos, Words{} + 0x10001);
}

// Transposes 16 or 32 bytes from each lane's own address: the first words of all, the second...
template <int BYTES>
class Piece {
    Words words[BYTES / 4];

  public:
    template <class RowOf>
    [[gnu::always_inline]] explicit Piece(RowOf row_of) {
        // Each 16 bytes of a register come from one row: register i has rows i, i + 4...
        Register in[BYTES / 16][4];
        unrolled<4>([&](int i) INLINED {
            const auto sixteen = [&](int row, int half) {
                return _mm_loadu_si128(reinterpret_cast<const __m128i *>(row_of(i + row)) + half);
            };
#ifdef __AVX512BW__
            if constexpr (BYTES == 16) {
                in[0][i] = _mm512_broadcast_i32x4(sixteen(0, 0));
                unrolled<3>([&](int later) INLINED {
                    const int row = 4 + 4 * later;
                    in[0][i] = _mm512_mask_broadcast_i32x4(in[0][i], 0xf << row, sixteen(row, 0));
                });
            } else {
                const auto whole = [&](int row) {
                    return _mm256_loadu_si256(reinterpret_cast<const __m256i *>(row_of(i + row)));
                };
                const auto two = [&](int row) {
                    const Register first = _mm512_castsi256_si512(whole(row));
                    return _mm512_inserti64x4(first, whole(row + 4), 1);
                };
                in[0][i] = _mm512_shuffle_i32x4(two(0), two(8), 0x88);
                in[1][i] = _mm512_shuffle_i32x4(two(0), two(8), 0xdd);
            }
#else
            unrolled<BYTES / 16>([&](int half) INLINED {
                in[half][i] = _mm256_set_m128i(sixteen(4, half), sixteen(0, half));
            });
#endif
        });
        unrolled<BYTES / 8>([&](int pair) INLINED {
            const int i = 2 * pair;
            const auto twos = [&](const Register * rows) {
                return i % 4 ? PUNA_BROAD(unpackhi_epi32)(rows[0], rows[1])
                             : PUNA_BROAD(unpacklo_epi32)(rows[0], rows[1]);
            };
            const Register first = twos(in[i / 4]), second = twos(in[i / 4] + 2);
            words[i] = Words(PUNA_BROAD(unpacklo_epi64)(first, second));
            words[i + 1] = Words(PUNA_BROAD(unpackhi_epi64)(first, second));
        });
    }

    Words operator[](int index) const { return words[index]; }
};

}  // namespace
