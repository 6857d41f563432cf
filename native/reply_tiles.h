// A few queries times one tile of the KV cache: the inner loops of reply_attention.h.
//
// Each number of the cache is used only a few times, so it is converted on its way to the products,
// and the next tile is fetched meanwhile.
#pragma once

#include <algorithm>
#include <type_traits>

#include "bands.h"
#include "cached_head.h"

namespace {
namespace reply {

constexpr int TILE = BAND;  // rows of the cache
constexpr int ROWS_PER_FETCH = 8;

// Some dimensions of each key, side by side as 16-bit floats. Rows that lie a power of two apart
// would push each other out of the fastest cache while they are transposed.
template <class Block>
struct Patch {
    static constexpr int WIDTH = 128;
    static constexpr bool IS_QUANTISED = !std::is_same_v<Block, ggml_fp16_t>;
    // A signed byte with these bits flipped is the 16-bit float that is greater by OFFSET.
    static constexpr int FLIPPED = 0x6480, OFFSET = 1152;

    alignas(CACHE_LINE) ggml_fp16_t keys[TILE][WIDTH], scales[WIDTH / QK8_0][TILE];
    const int width;

    [[gnu::always_inline]] Patch(const CachedHead & head, const int * rows, int first) :
        width(std::min(WIDTH, head.size - first)) {
        for (int lane = 0; lane < TILE; ++lane) {
            if constexpr (IS_QUANTISED) {
                unpack(lane, head.row<Block>(rows[lane]) + first / QK8_0);
            } else {
                copy(lane, head.row<Block>(rows[lane]) + first);
            }
        }
    }

    // Fills LANES bands with as many dimensions.
    [[gnu::always_inline]] void transpose(Band * to, int d) const {
        transpose_halves(to, [&](int lane) { return keys[lane] + d; });
        for (int v = 0; IS_QUANTISED && v < VECTORS; ++v) {
            const Broad scale = widened(scales[d / QK8_0], v * BROAD_LANES, TILE);
            for (int i = 0; i < LANES; ++i) {
                to[i].vectors[v] = fused(to[i].vectors[v], scale, scale * -float(OFFSET));
            }
        }
    }

  private:
    [[gnu::always_inline]] void copy(int lane, const ggml_fp16_t * from) {
        constexpr int STEP = sizeof(Broad) / sizeof(ggml_fp16_t);
        for (int d = 0; d < WIDTH; d += STEP) {
            if (d + STEP <= width) {
                std::memcpy(keys[lane] + d, from + d, sizeof(Broad));
            } else if (d < width) {
                std::copy(from + d, from + width, keys[lane] + d);
            }
        }
    }

    [[gnu::always_inline]] void unpack(int lane, const Block * from) {
        auto * to = reinterpret_cast<__m256i *>(keys[lane]);
        for (int block = 0; block < width / QK8_0; ++block) {
            scales[block][lane] = from[block].d;
            for (int half = 0; half < 2; ++half) {
                const auto bytes = __m128i(whole_numbers(from[block], half));
                *to++ = _mm256_cvtepu8_epi16(bytes) ^ _mm256_set1_epi16(FLIPPED);
            }
        }
    }
};

// Transposes the keys, to give each row a lane, and meanwhile multiplies COUNT queries by them.
template <class Block, int COUNT>
void transpose_keys(Band * products, Factors queries, const CachedHead head, const int * rows,
                    Band * keys, Fetcher & shared) {
    Fetcher fetcher = shared;
    Broad sums[COUNT][VECTORS] = {};
    for (int first = 0; first < head.size; first += Patch<Block>::WIDTH) {
        const Patch<Block> patch(head, rows, first);
        for (int d = first; d < first + patch.width; d += LANES) {
            fetcher.advance();
            patch.transpose(keys + d, d - first);
            for (int j = 0; j < LANES; ++j) {
                for (int i = 0; i < COUNT; ++i) {
                    const Broad factor = splat(queries.data[i * queries.i_step + d + j]);
                    for (int v = 0; v < VECTORS; ++v) {
                        sums[i][v] = fused(keys[d + j].vectors[v], factor, sums[i][v]);
                    }
                }
            }
        }
    }
    for (int i = 0; i < COUNT; ++i) {
        for (int v = 0; v < VECTORS; ++v) {
            products[i].vectors[v] = sums[i][v];
        }
    }
    shared = fetcher;
}

// The products of `count` queries with a tile's keys. `keys` has a band for each dimension.
// The fetcher advances once for each LANES of those.
template <int COUNT = DEPTH / 2>
void multiply_keys(Band * products, Factors queries, int count, const CachedHead & head,
                   const int * rows, Band * keys, Fetcher & fetcher) {
    if constexpr (COUNT > 1) {
        if (count < COUNT) {
            return multiply_keys<COUNT / 2>(products, queries, count, head, rows, keys, fetcher);
        }
    }
    head.with_type([&](auto block) {
        transpose_keys<decltype(block), COUNT>(products, queries, head, rows, keys, fetcher);
    });
    if constexpr (COUNT > 1) {
        constexpr int MOST_LEFT = COUNT == DEPTH / 2 ? DEPTH : COUNT - 1;
        multiply<MOST_LEFT>(products + COUNT, count - COUNT, nullptr, queries.from(COUNT, 0), keys,
                            head.size);
    }
}

// Adds one band of the values to the sums of COUNT queries.
template <class Block, int COUNT>
void add_some(Band * to, const Band * weights, const CachedHead head, const int * rows,
              unsigned band, Fetcher & shared, bool fetches) {
    // If the values end before the band's last vector, that one repeats its first.
    const unsigned first = band * BAND;
    const bool is_whole = !std::is_same_v<Block, ggml_fp16_t>;
    const unsigned step = is_whole || int(first) + BROAD_LANES < head.size ? BROAD_LANES : 0;
    Fetcher fetcher = shared;
    Broad sums[COUNT][VECTORS];
    for (int i = 0; i < COUNT; ++i) {
        for (int v = 0; v < VECTORS; ++v) {
            sums[i][v] = to[i].vectors[v];
        }
    }
#pragma GCC unroll 1
    for (int some = 0; some < TILE; some += ROWS_PER_FETCH) {
        if (fetches) {
            fetcher.advance();
        }
#pragma GCC unroll 2
        for (int row = some; row < some + ROWS_PER_FETCH; ++row) {
            const Block * values = head.row<Block>(rows[row]);
            for (int v = 0; v < VECTORS; ++v) {
                const Broad value = widened(values, first + v * step, head.size);
                for (int i = 0; i < COUNT; ++i) {
                    sums[i][v] = fused(value, splat(weights[i].lanes[row]), sums[i][v]);
                }
            }
        }
    }
    for (int i = 0; i < COUNT; ++i) {
        for (int v = 0; v < VECTORS; ++v) {
            to[i].vectors[v] = sums[i][v];
        }
    }
    shared = fetcher;
}

// The same for `count` queries. The fetcher advances once for each ROWS_PER_FETCH rows.
template <class Block>
void add_weighted(Band * sums, const Band * weights, int count, const CachedHead & head,
                  const int * rows, int band, Fetcher & fetcher) {
    constexpr decltype(&add_some<Block, 1>) few[] = {
        add_some<Block, 1>, add_some<Block, 2>, add_some<Block, 3>, add_some<Block, 4> };
    for (int first = 0, some; first < count; first += some) {
        some = count - first >= DEPTH ? DEPTH : std::min<int>(count - first, std::size(few));
        const auto add = some == DEPTH ? add_some<Block, DEPTH> : few[some - 1];
        add(sums + first, weights + first, head, rows, band, fetcher, first == 0);
    }
}

}  // namespace reply
}  // namespace
