// The types of quantised weights, each described once for all widths and processors.
//
// A weight is   scale * group's scale * (value - ZERO)  -  min scale * group's min.
// `unpack` takes several blocks, one in each lane. `from` reads 16 or 32 bytes of each, and `to`
// takes the values as unsigned bytes, by the index of the first of four. It may multiply them at
// once, so it must get a group's scale first, and then that group's values in their order.
#pragma once

#include <cstddef>

#define GGML_COMMON_DECL_CPP
#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"
#include "words.h"

namespace {

// No `value - ZERO` is further from 0 than REACH. Only a block of 256 has groups with scales.
template <class Block_, int SIZE_, int GROUP_, int ZERO_, int REACH_, bool HAS_MINS_ = false>
struct Type {
    using Block = Block_;
    static constexpr int SIZE = SIZE_, GROUP = GROUP_, ZERO = ZERO_, REACH = REACH_;
    static constexpr bool HAS_GROUPS = GROUP < SIZE, HAS_MINS = HAS_MINS_;
};

#define PUNA_UNPACK \
    template <class From, class To> [[gnu::always_inline]] static void unpack(From & from, To & to)

constexpr auto AS_THEY_ARE = [](Words values, int) { return values; };

// Sixteen bytes hold 32 values: the first half in their low nibbles, and the rest in the high ones.
template <class To, class Decode>
[[gnu::always_inline]] inline void unpack_nibbles(To & to, int first, const Piece<16> & bytes,
                                                  Decode decode) {
    unrolled<8>([&](int i) INLINED {
        to.set_values(first + 4 * i, decode(byte_bits(bytes[i % 4], i / 4 * 4, 4), 4 * i));
    });
}

struct Q8_0 : Type<block_q8_0, 32, 32, 128, 128> {
    PUNA_UNPACK {
        to.scale = half_of(from.peek(0)[0], 0);
        const Piece<32> values = from.read32(offsetof(Block, qs));
        unrolled<8>([&](int i) INLINED {
            to.set_values(4 * i, values[i] ^ ZERO * EACH_BYTE);
        });
    }
};

struct Q4_0 : Type<block_q4_0, 32, 32, 8, 8> {
    PUNA_UNPACK {
        to.scale = half_of(from.peek(0)[0], 0);
        unpack_nibbles(to, 0, from.read16(offsetof(Block, qs)), AS_THEY_ARE);
    }
};

struct Q5_0 : Type<block_q5_0, 32, 32, 16, 16> {
    PUNA_UNPACK {
        const Piece<16> head = from.peek(0);
        to.scale = half_of(head[0], 0);
        const Words fifths = head[0] >> 16 | head[1] << 16;
        unpack_nibbles(to, 0, from.read16(offsetof(Block, qs)), [&](Words low, int index) {
            // The product moves each of four bits to the fifth place of its own byte.
            return low | (bits(fifths, index, 4) * 0x02040810 & 16 * EACH_BYTE);
        });
    }
};

struct IQ4_NL : Type<block_iq4_nl, 32, 32, 128, 127> {
    static Words decode(Words nibbles, int) { return look_up(nibbles, kvalues_iq4nl, -128); }

    PUNA_UNPACK {
        to.scale = half_of(from.peek(0)[0], 0);
        unpack_nibbles(to, 0, from.read16(offsetof(Block, qs)), decode);
    }
};

struct MXFP4 : Type<block_mxfp4, 32, 32, 12, 12> {
    PUNA_UNPACK {
        // The table's values are doubled, so the scale is 2^(exponent - 128).
        const Words exponent = bits(from.peek(0)[0], 0, 8);
        to.scale = Broad(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
        unpack_nibbles(to, 0, from.read16(offsetof(Block, qs)),
                       [](Words nibbles, int) { return look_up(nibbles, kvalues_mxfp4, ZERO); });
    }
};

struct IQ4_XS : Type<block_iq4_xs, 256, 32, 128, 127> {
    PUNA_UNPACK {
        const Piece<16> head = from.peek(0);
        to.scale = half_of(head[0], 0);
        unrolled<8>([&](int group) INLINED {
            const Words high = bits(head[0], 16 + 2 * group, 2);
            to.set_group_scale(group, (bits(head[1], 4 * group, 4) | high << 4) - 32);
            const Piece<16> nibbles = from.read16(offsetof(Block, qs) + 16 * group);
            unpack_nibbles(to, 32 * group, nibbles, IQ4_NL::decode);
        });
    }
};

// Q4_K and Q5_K start with two scales, and then eight scales and eight mins of six bits.
template <class To>
[[gnu::always_inline]] inline void unpack_scales_and_mins(To & to, const Piece<16> & head) {
    to.scale = half_of(head[0], 0);
    to.min_scale = half_of(head[0], 1);
    const auto four = [&](int is_min, int half) {
        return half ? byte_bits(head[3], 4 * is_min, 4) | moved_bits(head[1 + is_min], 6, 2, 4)
                    : byte_bits(head[1 + is_min], 0, 6);
    };
    unrolled<2>([&](int half) INLINED {
        to.set_four_mins(4 * half, four(true, half));
        unrolled<4>([&](int i) INLINED {
            to.set_group_scale(4 * half + i, bits(four(false, half), 8 * i, 8));
        });
    });
}

// In the K types, 32 bytes hold BITS bits of 32 values in a row, then of the next 32, and so on.
// This takes a block's values from `offset`, and `decode` adds any bits that are kept apart.
template <int BITS, class From, class To, class Decode>
[[gnu::always_inline]] inline void unpack_fields(From & from, To & to, size_t offset,
                                                 Decode decode) {
    unrolled<BITS>([&](int piece) INLINED {
        const Piece<32> bytes = from.read32(offset + 32 * piece);
        unrolled<64 / BITS>([&](int i) INLINED {
            const int index = piece * 256 / BITS + 4 * i;
            to.set_values(index, decode(byte_bits(bytes[i % 8], i / 8 * BITS, BITS), index));
        });
    });
}

// Of four values, in such a field of single bits.
inline Words high_bit(const Piece<32> & bytes, int index, int place) {
    return moved_bits(bytes[index % 32 / 4], index / 32, 1, place);
}

struct Q4_K : Type<block_q4_K, 256, 32, 0, 15, true> {
    PUNA_UNPACK {
        unpack_scales_and_mins(to, from.peek(0));
        unpack_fields<4>(from, to, offsetof(Block, qs), AS_THEY_ARE);
    }
};

struct Q5_K : Type<block_q5_K, 256, 32, 0, 31, true> {
    PUNA_UNPACK {
        unpack_scales_and_mins(to, from.peek(0));
        const Piece<32> fifths = from.read32(offsetof(Block, qh));
        unpack_fields<4>(from, to, offsetof(Block, qs),
                         [&](Words low, int index) { return low | high_bit(fifths, index, 4); });
    }
};

struct Q2_K : Type<block_q2_K, 256, 16, 0, 3, true> {
    PUNA_UNPACK {
        const Piece<16> head = from.read16(0), tail = from.peek(sizeof(Block) - 16);
        to.scale = half_of(tail[3], 0);
        to.min_scale = half_of(tail[3], 1);
        unrolled<4>([&](int four) INLINED {
            to.set_four_mins(4 * four, byte_bits(head[four], 4, 4));
            unrolled<4>([&](int i) INLINED {
                to.set_group_scale(4 * four + i, bits(head[four], 8 * i, 4));
            });
        });
        unpack_fields<2>(from, to, offsetof(Block, qs), AS_THEY_ARE);
    }
};

struct Q3_K : Type<block_q3_K, 256, 16, 4, 4> {
    PUNA_UNPACK {
        to.scale = half_of(from.peek(sizeof(Block) - 16)[3], 1);
        const Piece<16> scales = from.peek(offsetof(Block, scales) - 4);
        unrolled<4>([&](int four) INLINED {
            const Words low = byte_bits(scales[1 + four % 2], four / 2 * 4, 4);
            const Words bytes = low | moved_bits(scales[3], 2 * four, 2, 4);
            unrolled<4>([&](int i) INLINED {
                to.set_group_scale(4 * four + i, bits(bytes, 8 * i, 8) - 32);
            });
        });
        const Piece<32> thirds = from.read32(offsetof(Block, hmask));
        unpack_fields<2>(from, to, offsetof(Block, qs),
                         [&](Words low, int index) { return low | high_bit(thirds, index, 2); });
    }
};

struct Q6_K : Type<block_q6_K, 256, 16, 32, 32> {
    PUNA_UNPACK {
        const Piece<32> tail = from.read32(sizeof(Block) - 32);
        to.scale = half_of(tail[7], 1);
        unrolled<16>([&](int group) INLINED {
            const int byte = offsetof(Block, scales) + group - (sizeof(Block) - 32);
            to.set_group_scale(group, signed_byte(tail[byte / 4], byte % 4));
        });
        // Each 128 values have 64 bytes of nibbles, and 32 bytes of the two high bits.
        unrolled<2>([&](int half) INLINED {
            const Piece<32> high = from.read32(offsetof(Block, qh) + 32 * half);
            unrolled<2>([&](int piece) INLINED {
                const Piece<32> low = from.read32(64 * half + 32 * piece);
                unrolled<16>([&](int i) INLINED {
                    const int word = i / 2, field = piece + i % 2 * 2;
                    to.set_values(128 * half + 32 * field + 4 * word,
                                  byte_bits(low[word], i % 2 * 4, 4) |
                                      moved_bits(high[word], 2 * field, 2, 4));
                });
            });
        });
    }
};

}  // namespace
