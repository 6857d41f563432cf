// Quantised weights times one token, where the time goes to reading them.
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

    template <class BlockAt>
    void fill(BlockAt block_at) {
        for (int first = 0; first < WIDTH; first += BROAD_LANES) {
            const char * blocks[BROAD_LANES];
            for (int lane = 0; lane < BROAD_LANES; ++lane) {
                blocks[lane] = block_at(first + lane);
            }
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
template <class T>
class Multiplier : public Scales<T> {
    using S = Summing<T>;
    static constexpr int SUMS = offsetof(Input<T>, sums) / 4, STEPS = T::SIZE / 4;
    const char * const weights;
    const uint32_t * const inputs;
    Words dots[S::RUNS], total{};

  public:
    static constexpr int BYTES = BROAD_LANES * sizeof(typename T::Block);

    // `inputs` is in a tile's first word, at the first lane's block.
    Multiplier(const char * weights, const uint32_t * inputs) : weights(weights), inputs(inputs) {}

    [[gnu::always_inline]] void set_values(int index, Words four) {
        const int run = index / S::RUN;
        if (index % S::RUN == 0) {
            dots[run] = S::ZERO ? input(SUMS + run) : Words{};
        }
        dots[run] = S::add_products(dots[run], S::as_multiplied(four), input(index / 4));
        asm volatile("" : "+v"(dots[run]));  // It keeps its place among the fetches.
        if (index % S::RUN == S::RUN - 4) {
            total = in_register(this->add_run(total, dots[run], run));
        }
        fetch(index / 4);
    }

    [[gnu::always_inline]] Broad products() const {
        return this->scaled(total, [&](int pair) { return input(SUMS + pair); });
    }

  private:
    Words input(int word) const {
        Words words;
        std::memcpy(&words, inputs + word * InputTile<T>::WIDTH, sizeof(words));
        return words;
    }

    // A processor drops a fetch while its queue is full, so each line is asked for three, two and
    // one page early. The fetches must be even, and the compiler would bunch those of its own.
    [[gnu::always_inline]] void fetch(int step) const {
        constexpr int LINES = (BYTES - 1) / CACHE_LINE + 1;
        unrolled<(LINES - 1) / STEPS + 1>([&](int i) INLINED {
            const int line = step * LINES / STEPS + i;
            if (line < (step + 1) * LINES / STEPS) {
                unrolled<3>([&](int page) INLINED {
                    const char * ahead = weights + line * CACHE_LINE + (page + 1) * PAGE;
                    asm volatile("prefetcht0 %a0" : : "p"(ahead));
                });
            }
        });
    }
};

// One thread's part in one product.
template <class T>
class Stream {
    using Tile = InputTile<T>;
    const unsigned blocks;  // of a row
    const Route * route = nullptr;  // whose input is in the tiles
    Tile * tiles = nullptr;
    float * products = nullptr;  // of each block of a vector of rows

  public:
    explicit Stream(const Product & product) : blocks(product.columns / T::SIZE) {}

    // The rows must follow each other without gaps. `block_at` finds a block of the task's input.
    template <class BlockAt>
    void compute_band(const Task & task, BlockAt block_at) {
        if (std::exchange(route, task.routes) != task.routes) {
            lay_out(block_at);
        }
        Broad sums[PARTS];
#pragma GCC unroll 1
        for (int part = 0; part < PARTS; ++part) {
            multiply(task.weights + part * BROAD_LANES * task.stride);
            sums[part] = sum_rows();
        }
        task.write(0, sums);
    }

  private:
    template <class BlockAt>
    void lay_out(BlockAt block_at) {
        thread_local std::vector<Tile> own_tiles;
        thread_local std::vector<float> own_products;
        const size_t count = (blocks - 1) / BROAD_LANES + 1;
        own_tiles.resize(std::max(own_tiles.size(), count));
        // `sum_rows` reads a little past the last row.
        own_products.resize(std::max<size_t>(own_products.size(), (blocks + 1) * BROAD_LANES));
        tiles = own_tiles.data();
        products = own_products.data();
        for (unsigned tile = 0; tile < count; ++tile) {
            const unsigned first = tile * BROAD_LANES;
            tiles[tile].fill([&](int lane) { return block_at((first + lane) % blocks); });
        }
    }

    // The block's first word, with the next blocks' beside it.
    const uint32_t * input(unsigned block) const {
        return tiles[block / BROAD_LANES].words + block % BROAD_LANES;
    }

    // A vector of rows has as many vectors of blocks as a row has blocks.
    [[gnu::noinline, gnu::flatten]] void multiply(const char * weights) const {
        const unsigned step = BROAD_LANES % blocks;
#pragma GCC unroll 1
        for (unsigned i = 0, block = 0; i < blocks; ++i) {
            StreamReader<typename T::Block> from{ weights };
            Multiplier<T> to(weights, input(block));
            T::unpack(from, to);
            store(products + i * BROAD_LANES, to.products());
            weights += to.BYTES;
            block += block + step < blocks ? step : step - blocks;
        }
    }

    // Gives each row a lane again, to add its blocks in the order that holds at every width.
    Broad sum_rows() const {
        constexpr int SCALE = offsetof(Input<T>, scale) / 4 * Tile::WIDTH;
        Broad sum{};
#pragma GCC unroll 1
        for (unsigned first = 0; first < blocks; first += 4) {
            const Piece<16> piece([&](int lane) { return products + lane * blocks + first; });
            unrolled<4>([&](int i) INLINED {
                const Broad scale = Broad(Words{} + input(first)[SCALE + i]);
                sum = first + i < blocks ? fused(Broad(piece[i]), scale, sum) : sum;
            });
        }
        return sum;
    }
};

}  // namespace quantised
}  // namespace
