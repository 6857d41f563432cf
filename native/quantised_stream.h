// Quantised weights times a few tokens, where the time goes to reading them.
//
// The lanes hold blocks that follow each other in the file, whichever rows they belong to. So the
// weights are read in the order of their bytes, which is what memory is fastest at.
#pragma once

#include <vector>

#include "matmul_operands.h"
#include "panels.h"

namespace {
namespace quantised {

// A vector of blocks that follow each other.
template <class Block>
struct StreamReader {
    const char * first;

    template <int BYTES = 16>
    [[gnu::always_inline]] Piece<BYTES> peek(size_t offset) const {
        return Piece<BYTES>([&](int lane) { return first + lane * sizeof(Block) + offset; });
    }

    [[gnu::always_inline]] Piece<16> read16(size_t offset) const { return peek(offset); }
    [[gnu::always_inline]] Piece<32> read32(size_t offset) const { return peek<32>(offset); }
};

// The words of an input's blocks, with a block in each lane. A vector of weights may start anywhere
// in a row and end in the next. So a tile is two vectors wide, and its blocks go round.
template <class T>
struct InputTile {
    static constexpr int WORDS = sizeof(Input<T>) / 4, WIDTH = 2 * BROAD_LANES;
    alignas(CACHE_LINE) uint32_t words[WORDS * WIDTH];

    template <class NextBlock>
    void fill(NextBlock next_block) {
        for (int first = 0; first < WIDTH; first += BROAD_LANES) {
            const char * blocks[BROAD_LANES];
            std::generate_n(blocks, BROAD_LANES, next_block);
            for (int next = 0; next < WORDS; next += 4) {
                const int word = std::min(next, WORDS - 4);
                const Piece<16> piece([&](int lane) { return blocks[lane] + 4 * word; });
                for (int i = 0; i < 4; ++i) {
                    *reinterpret_cast<Words *>(words + (word + i) * WIDTH + first) = piece[i];
                }
            }
        }
    }
};

// Takes the place of a panel in `unpack`, and multiplies the values instead of keeping them.
template <class T, int TOKENS>
class Multiplier : public Scales<T> {
    using S = Summing<T>;
    static constexpr int SUMS = offsetof(Input<T>, sums) / 4, STEPS = T::SIZE / 4;
    const char * const weights;
    const uint32_t * const inputs;
    Words dots[TOKENS][S::RUNS], totals[TOKENS] = {};

  public:
    static constexpr int BYTES = BROAD_LANES * sizeof(typename T::Block);

    // `inputs` is in a tile's first word, at the first lane's block. The next token's tile follows.
    Multiplier(const char * weights, const uint32_t * inputs) : weights(weights), inputs(inputs) {}

    [[gnu::always_inline]] void set_values(int index, Words four) {
        const int run = index / S::RUN;
        unrolled<TOKENS>([&](int token) INLINED {
            Words & dot = dots[token][run];
            if (index % S::RUN == 0) {
                dot = S::ZERO ? input(token, SUMS + run) : Words{};
            }
            dot = S::add_products(dot, S::as_multiplied(four), input(token, index / 4));
            asm volatile("" : "+v"(dot));  // It keeps its place among the fetches.
            if (index % S::RUN == S::RUN - 4) {
                totals[token] = in_register(this->add_run(totals[token], dot, run));
            }
        });
        fetch(index / 4);
    }

    [[gnu::always_inline]] Broad products(int token) const {
        return this->scaled(totals[token], [&](int pair) { return input(token, SUMS + pair); });
    }

  private:
    Words input(int token, int word) const {
        using Tile = InputTile<T>;
        Words words;
        std::memcpy(&words, inputs + (token * Tile::WORDS + word) * Tile::WIDTH, sizeof(words));
        return words;
    }

    // The fetches must be even, and the compiler would bunch those of its own.
    [[gnu::always_inline]] void fetch(int step) const {
        constexpr int LINES = (BYTES - 1) / CACHE_LINE + 1;
        constexpr int TIMES = REPEATS_FETCHES ? 3 : 1, LEAD = REPEATS_FETCHES ? PAGE : 3 * PAGE / 4;
        unrolled<(LINES - 1) / STEPS + 1>([&](int i) INLINED {
            const int line = step * LINES / STEPS + i;
            if (line < (step + 1) * LINES / STEPS) {
                unrolled<TIMES>([&](int time) INLINED {
                    const char * ahead = weights + line * CACHE_LINE + (time + 1) * LEAD;
                    asm volatile("prefetcht0 %0" : : "m"(*ahead));
                });
            }
        });
    }
};

// One thread's part in one product.
template <class T>
class Stream {
    using Tile = InputTile<T>;
    static constexpr int MOST_TOKENS = 3;
    // Every row reads all of the tiles, so several tokens' must fit into a 32 KB first-level cache.
    static constexpr unsigned MOST_TILES = 28 * 1024 / sizeof(Tile);
    const unsigned blocks, tile_count;  // of a row, and of a token
    const Route * routes = nullptr;  // whose inputs are in the tiles
    int tokens = 0;
    Tile * tiles = nullptr;
    float * products = nullptr;  // of each token, row of a band, and block

  public:
    explicit Stream(const Product & product) :
        blocks(product.columns / T::SIZE), tile_count((blocks - 1) / BROAD_LANES + 1) {}

    bool is_faster_for(int count) const {
        return count == 1 || (count <= MOST_TOKENS && count * tile_count <= MOST_TILES);
    }

    // The rows must follow each other without gaps. `block_at` finds a block of a route's input.
    template <class BlockAt>
    void compute_band(const Task & task, BlockAt block_at) {
        static constexpr decltype(&Stream::multiply<1>) by_tokens[MOST_TOKENS] = {
            &Stream::multiply<1>, &Stream::multiply<2>, &Stream::multiply<3> };
        if (std::exchange(routes, task.routes) != task.routes) {
            tokens = task.tokens;
            lay_out(block_at);
        }
        (this->*by_tokens[tokens - 1])(task.weights);
        for (int token = 0; token < tokens; ++token) {
            Broad sums[PARTS] = {};
            sum_rows(sums, token);
            task.write(token, sums);
        }
    }

  private:
    template <class BlockAt>
    void lay_out(BlockAt block_at) {
        thread_local std::vector<Tile> own_tiles;
        thread_local std::vector<float> own_products;
        const auto with_room = [](auto & vector, size_t size) {
            vector.resize(std::max(vector.size(), size));
            return vector.data();
        };
        tiles = with_room(own_tiles, tile_count * tokens);
        // `sum_rows` reads a little past the last row.
        products = with_room(own_products, (tokens * PARTS * blocks + 1) * BROAD_LANES);
        for (unsigned tile = 0; tile < tile_count; ++tile) {
            for (int token = 0; token < tokens; ++token) {
                unsigned block = tile * BROAD_LANES;
                tiles[tile * tokens + token].fill([&] {
                    block = block < blocks ? block : 0;
                    return block_at(routes[token], block++);
                });
            }
        }
    }

    // The block's first word, with the next blocks' beside it.
    const uint32_t * input(int token, unsigned block) const {
        return tiles[block / BROAD_LANES * tokens + token].words + block % BROAD_LANES;
    }

    // A vector of rows has as many vectors of blocks as a row has blocks.
    template <int TOKENS>
    [[gnu::noinline, gnu::flatten]] void multiply(const char * weights) const {
        const unsigned step = BROAD_LANES % blocks, vectors = PARTS * blocks;
#pragma GCC unroll 1
        for (unsigned i = 0, block = 0; i < vectors; ++i) {
            StreamReader<typename T::Block> from{ weights };
            Multiplier<T, TOKENS> to(weights, input(0, block));
            T::unpack(from, to);
            unrolled<TOKENS>([&](int token) INLINED {
                store(products + (token * vectors + i) * BROAD_LANES, to.products(token));
            });
            weights += to.BYTES;
            block = block + step < blocks ? block + step : block + step - blocks;
        }
    }

    // Gives each row a lane again, to add its blocks just as `Kernel::add_block` does.
    void sum_rows(Broad (&sums)[PARTS], int token) const {
        constexpr int SCALE = offsetof(Input<T>, scale) / 4 * Tile::WIDTH;
#pragma GCC unroll 1
        for (unsigned first = 0; first < blocks; first += 4) {
            const uint32_t * scales = input(token, first) + SCALE;
            // The parts take turns, to hide the wait for each sum.
            unrolled<PARTS>([&](int part) INLINED {
                const float * rows = products + (token * PARTS + part) * blocks * BROAD_LANES;
                const Piece<16> piece([&](size_t lane) { return rows + lane * blocks + first; });
                unrolled<4>([&](int i) INLINED {
                    if (first + i < blocks) {
                        sums[part] = fused(Broad(piece[i]), Broad(Words{} + scales[i]), sums[part]);
                    }
                });
            });
        }
    }
};

}  // namespace quantised
}  // namespace
