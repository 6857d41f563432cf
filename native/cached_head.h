// One head's keys or values in the KV cache, of any type that Puna's settings offer.
#pragma once

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"
#include "ggml-impl.h"
#include "lanes.h"

namespace {

typedef int8_t Bytes __attribute__((vector_size(16)));

// Sixteen of a block's whole numbers, which its scale multiplies.
inline Bytes whole_numbers(const block_q8_0 & block, int half) {
    Bytes bytes;
    std::memcpy(&bytes, block.qs + half * sizeof(Bytes), sizeof(Bytes));
    return bytes;
}

inline Bytes whole_numbers(const block_q4_0 & block, int half) {
    const __m128i pairs = _mm_loadu_si128(reinterpret_cast<const __m128i *>(block.qs));
    return (Bytes(_mm_srli_epi16(pairs, 4 * half)) & 15) - 8;
}

// A row's numbers from `d` on, which is a multiple of BROAD_LANES. Nothing is rounded.
template <class Block>
[[gnu::always_inline]] inline Broad widened(const Block * row, unsigned d, int) {
    const Block & block = row[d / QK8_0];
    const __m128i bytes = __m128i(whole_numbers(block, d % QK8_0 / sizeof(Bytes)));
#ifdef __AVX512BW__
    const auto numbers = BroadIntegers(_mm512_maskz_cvtepi8_epi32(-1, bytes));
#else
    const auto numbers =
        BroadIntegers(_mm256_cvtepi8_epi32(d % sizeof(Bytes) ? _mm_srli_si128(bytes, 8) : bytes));
#endif
    return __builtin_convertvector(numbers, Broad) * splat(_cvtsh_ss(block.d));
}

// A row of 16-bit floats may end in the middle of a vector.
[[gnu::always_inline]] inline Broad widened(const ggml_fp16_t * row, unsigned d,
                                            [[maybe_unused]] int size) {
#ifdef __AVX512BW__
    const __mmask16 lanes = size - d < BROAD_LANES ? 0xff : 0xffff;
    return _mm512_maskz_cvtph_ps(-1, _mm256_maskz_loadu_epi16(lanes, row + d));
#else
    return load_halves(row + d);
#endif
}

struct CachedHead {
    const char * first;
    size_t stride;
    int size;
    ggml_type type;

    static bool covers(const ggml_tensor * cache) {
        const ggml_type type = cache->type;
        return (type == GGML_TYPE_F16 || type == GGML_TYPE_Q8_0 || type == GGML_TYPE_Q4_0) &&
               cache->ne[0] % LANES == 0;
    }

    // Calls `run` with a block, or a 16-bit float, for the sake of its type.
    template <class Run>
    [[gnu::always_inline]] void with_type(Run run) const {
        switch (type) {
            case GGML_TYPE_Q8_0: return run(block_q8_0{});
            case GGML_TYPE_Q4_0: return run(block_q4_0{});
            default: return run(ggml_fp16_t{});
        }
    }

    template <class Block>
    const Block * row(int index) const {
        return reinterpret_cast<const Block *>(first + index * stride);
    }
};

// Fetches the same bytes of some rows, a few lines at a time and in the order in which they lie.
// Asked for all at once, they would hold up the arithmetic until the last was on its way.
class Fetcher {
  public:
    // The bytes are those of `count` numbers from `d` on, which may reach into the next heads.
    Fetcher(const CachedHead & head, int d, int count) : first(head.first), stride(head.stride) {
        const size_t block = ggml_blck_size(head.type), block_bytes = ggml_type_size(head.type);
        first += d / block * block_bytes;
        bytes = (count + block - 1) / block * block_bytes;
    }

    // They are all fetched after so many calls of `advance`.
    void start(const int * rows, int count, int steps) {
        next_row = rows;
        end_row = rows + count;
        line = end_line = nullptr;
        const bool is_aligned = (uintptr_t(first) | stride | bytes) % CACHE_LINE == 0;
        lines_per_step = (count * (bytes / CACHE_LINE + (is_aligned ? 0 : 2)) + steps - 1) / steps;
    }

    [[gnu::always_inline]] void advance() {
        for (int i = 0; i < lines_per_step; ++i, line += CACHE_LINE) {
            if (line >= end_line) {
                if (next_row == end_row) {
                    return;
                }
                line = first + *next_row++ * stride;
                end_line = line + bytes;
                line -= uintptr_t(line) % CACHE_LINE;
            }
            _mm_prefetch(line, _MM_HINT_T1);
        }
    }

  private:
    const char *first, *line = nullptr, *end_line = nullptr;
    size_t stride;
    const int *next_row = nullptr, *end_row = nullptr;
    int bytes, lines_per_step = 0;
};

}  // namespace
