// Quantised weights times tokens, for every width. A few go on to quantised_stream.h.
//
// The weights stay as they are in the file. A span of a band of rows is unpacked into the fastest
// cache, which costs less than waiting for memory does, and all tokens of a strip then use it.
// A block's products are summed as integers, which is exact in any order. Only `add_block` rounds,
// and `Stream::sum_rows` must round as it does.
#pragma once

#include "matmul_operands.h"
#include "panels.h"
#include "quantised_stream.h"

namespace {
namespace quantised {

constexpr int ROWS = PARTS * BROAD_LANES;
constexpr int TILE = 4;  // tokens whose sums are in registers together
constexpr int SPAN = 256;  // columns
constexpr int STRIP = 256;  // tokens

// The compiler would work out every address from this one in advance, and run out of registers.
[[gnu::always_inline]] inline void keep_opaque(const char *& address) { asm("" : "+r"(address)); }

// Fetches the next band in the order of its bytes, evenly over the work on this one, so that
// memory is never idle and no load waits for it.
struct Fetcher {
    // Fetches beside each run of products, and beside each 16 bytes of a vector of rows.
    static constexpr int BURST = BROAD_LANES / 4;
    const char * next;
    int64_t step;

    [[gnu::always_inline]] void fetch(int count) {
        for (int i = 0; i < count; i += 2) {
            fetch_line(next);
            fetch_line(next + step);
            next += 2 * step;
            keep_opaque(next);
        }
    }
};

// The same block of a vector of rows.
class Reader {
    // With these few registers, every row's address fits into the load itself.
    const char * fourths[BROAD_LANES / 4];
    const int64_t stride, triple;
    Fetcher & fetcher;

  public:
    [[gnu::always_inline]] Reader(const char * block, int64_t stride, Fetcher & fetcher) :
        stride(stride), triple(3 * stride), fetcher(fetcher) {
        for (int i = 0; i < BROAD_LANES / 4; ++i) {
            fourths[i] = block + 4 * i * stride;
        }
    }

    // For a block's scales. It fetches nothing, as those are a small part of its bytes.
    template <int BYTES = 16>
    [[gnu::always_inline]] Piece<BYTES> peek(size_t offset) {
        for (const char *& row : fourths) {
            keep_opaque(row);
        }
        return Piece<BYTES>([&](int lane) {
            return fourths[lane / 4] + (lane % 4 == 3 ? triple : lane % 4 * stride) + offset;
        });
    }

    [[gnu::always_inline]] Piece<16> read16(size_t offset) {
        fetcher.fetch(Fetcher::BURST);
        return peek(offset);
    }

    [[gnu::always_inline]] Piece<32> read32(size_t offset) {
        fetcher.fetch(2 * Fetcher::BURST);
        return peek<32>(offset);
    }
};

template <class T>
struct Kernel {
    using Block = typename T::Block;
    using S = Summing<T>;
    using Sums = Broad[PARTS];
    static constexpr int BLOCKS = SPAN / T::SIZE;  // of a span
    using Panels = Panel<T>[PARTS];

    // The inputs lie span by span, so the tokens of a strip are read as one stream.
    static size_t span_bytes(const Product & product) {
        return product.input_count * BLOCKS * sizeof(Input<T>);
    }

    static size_t work_bytes(const Product & product) {
        return product.table_bytes() + (product.columns + SPAN - 1) / SPAN * span_bytes(product);
    }

    static void compute(const ggml_compute_params * params, const Product & product) {
        const auto inputs = reinterpret_cast<Input<T> *>(product.after_tables());
        if (params->ith == 0) {
            product.make_tasks(ROWS, STRIP, [&](int64_t index) { return inputs + index * BLOCKS; });
        }
        prepare(params, product, inputs);
        Stream<T> stream(product);
        for_each_band(params, product, ROWS, [&](const Task & task) {
            if (!stream.is_faster_for(task.tokens) || task.stride != product.row_bytes) {
                return compute_band(product, task);
            }
            stream.compute_band(task, [&](const Route & route, unsigned block) {
                const char * span = route.input + block / BLOCKS * span_bytes(product);
                return span + block % BLOCKS * sizeof(Input<T>);
            });
        });
    }

    // Each thread quantises its share of the blocks.
    static void prepare(const ggml_compute_params * params, const Product & product,
                        Input<T> * to) {
        const int64_t blocks = product.columns / T::SIZE, count = blocks * product.input_count;
        const int64_t end = count * (params->ith + 1) / params->nth;
        for (int64_t next = count * params->ith / params->nth; next < end;) {
            const int64_t token = next / blocks;
            const float * from = product.input(token);
            for (int64_t block = next % blocks; block < blocks && next < end; ++block, ++next) {
                const int64_t span = block / BLOCKS * product.input_count + token;
                new (to + span * BLOCKS + block % BLOCKS) Input<T>(from + block * T::SIZE);
            }
        }
    }

    static void compute_band(const Product & product, const Task & task) {
        const int64_t blocks = product.columns / T::SIZE;
        fetch_first_band(product, task);
        Panels panels[BLOCKS];
        Sums sums[STRIP];
        std::memset(sums, 0, task.tokens * sizeof(Sums));
        const int tiles = (task.tokens + TILE - 1) / TILE;
        const int fetches = (PARTS * ((sizeof(Block) - 1) / 16) + tiles * S::RUNS) * Fetcher::BURST;
        Fetcher fetcher{ nullptr, int64_t(ROWS * sizeof(Block) + fetches - 1) / fetches };
        for (int64_t first = 0; first < blocks; first += BLOCKS) {
            const int count = std::min<int64_t>(BLOCKS, blocks - first);
            fetcher.next = task.ahead + first * ROWS * sizeof(Block);
            const char * span = task.weights + first * sizeof(Block);
            fetcher.next = unpack(panels, count, span, task.stride, fetcher);
            const size_t offset = first / BLOCKS * span_bytes(product);
            for (int token = 0; token < task.tokens; token += TILE) {
                const int tokens = std::min(TILE, task.tokens - token);
                fetcher.next = by_tokens<TILE>(tokens)(sums + token, panels, count,
                                                       task.routes + token, offset, fetcher);
                for (int i = token; i < token + tokens && first + count == blocks; ++i) {
                    task.write(i, sums[i]);
                }
            }
        }
    }

    // This and `multiply` return how far the fetcher has come.
    [[gnu::noinline, gnu::flatten]] static const char * unpack(
        Panels * panels, int count, const char * span, int64_t stride, Fetcher fetcher) {
#pragma GCC unroll 1
        for (int i = 0; i < count * PARTS; ++i) {
            const int block = i / PARTS, part = i % PARTS;
            const char * first = span + part * BROAD_LANES * stride + block * sizeof(Block);
            Reader from(first, stride, fetcher);
            T::unpack(from, panels[block][part]);
        }
        return fetcher.next;
    }

    template <int MOST>
    static auto by_tokens(int tokens) {
        if constexpr (MOST > 1) {
            if (tokens < MOST) {
                return by_tokens<MOST - 1>(tokens);
            }
        }
        return &multiply<MOST>;
    }

    template <int TOKENS>
    [[gnu::noinline, gnu::flatten]] static const char * multiply(
        Sums * sums, const Panels * panels, int count, const Route * routes, size_t offset,
        Fetcher fetcher) {
        const Input<T> * inputs[TOKENS];
        for (int token = 0; token < TOKENS; ++token) {
            inputs[token] = reinterpret_cast<const Input<T> *>(routes[token].input + offset);
        }
#pragma GCC unroll 1
        for (int block = 0; block < (BLOCKS > 1 ? count : 1); ++block) {
            Words totals[TOKENS][PARTS] = {};
#pragma GCC unroll 1
            for (int run = 0; run < S::RUNS; ++run) {
                fetcher.fetch(Fetcher::BURST);
                add_run<TOKENS>(totals, panels[block], inputs, block, run);
            }
            for (int token = 0; token < TOKENS; ++token) {
                for (int part = 0; part < PARTS; ++part) {
                    add_block(sums[token][part], totals[token][part], panels[block][part],
                              inputs[token][block]);
                }
            }
        }
        return fetcher.next;
    }

    template <int TOKENS>
    static void add_run(Words (&totals)[TOKENS][PARTS], const Panels & panels,
                        const Input<T> * const * inputs, int block, int run) {
        Words dots[TOKENS][PARTS];
        for (int token = 0; token < TOKENS; ++token) {
            const uint32_t start = S::ZERO ? inputs[token][block].sums[run] : 0;
            std::fill_n(dots[token], PARTS, Words{} + start);
        }
#pragma GCC unroll 8
        for (int i = 0; i < S::RUN / 4; ++i) {
            const int word = run * (S::RUN / 4) + i;
            Words weights[PARTS];
            for (int part = 0; part < PARTS; ++part) {
                weights[part] = in_register(panels[part].values[word]);
            }
#pragma GCC unroll 8
            for (int token = 0; token < TOKENS; ++token) {
                const Words values = Words{} + inputs[token][block].values[word];
                for (int part = 0; part < PARTS; ++part) {
                    dots[token][part] = S::add_products(dots[token][part], weights[part], values);
                }
            }
        }
#pragma GCC unroll 8
        for (int token = 0; token < TOKENS; ++token) {
            for (int part = 0; part < PARTS; ++part) {
                Words & total = totals[token][part];
                total = panels[part].add_run(total, dots[token][part], run);
            }
        }
    }

    static void add_block(Broad & sum, Words total, const Panel<T> & panel,
                          const Input<T> & input) {
        const auto sums = [&](int pair) { return Words{} + input.sums[pair]; };
        sum = fused(panel.scaled(total, sums), splat(input.scale), sum);
    }
};

}  // namespace quantised
}  // namespace
