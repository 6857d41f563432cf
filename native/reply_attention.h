// Flash attention for a few tokens of each sequence: replies, drafts, ends of prompts.
//
// ggml's kernel for these walks the KV cache once for each query head and each token. Here it is
// walked once, in two stages. First the scores are made, and threads share the cache's rows. Then
// the values are added up, and threads share their dimensions. So even one token with two KV heads
// has work for many threads, and yet no sum is ever split: each has the same terms, in the same
// order, as in prompt_attention.h.
#pragma once

#include <vector>

#include "attention_operands.h"
#include "reply_tiles.h"

namespace {
namespace reply {

// A long context takes several rounds of both stages, so that its scores stay in the cores' caches.
constexpr int SCORES_PER_THREAD = 1 << 17;
// There are fewer tasks for the values, as memory is slow to give a narrow stripe of each row.
constexpr int STRIPES_PER_THREAD = 2;
// Up to so many rows, it is faster to give each thread whole heads, if there are enough of them.
constexpr int FEW_ROWS = 512;

// What the stages of one slice share. A KV head's queries are numbered by head and then by token.
// A piece is a band of one head's values, and pieces are numbered through all the heads.
struct Slice {
    std::vector<int> columns, rows;  // that any token sees; the rest are never read
    std::vector<float> queries;
    std::vector<Band> scores;  // for each KV head, tile of the round, and query
    std::vector<Band> sums;  // for each piece and query
    std::vector<Softmax> softmaxes;  // likewise, but only a task's first piece of a head has them
};

// A part of a range, which is cut into equal parts.
struct Span {
    int first, end;

    int size() const { return end - first; }
    Span cut(int part, int parts) const {
        return { first + size() * part / parts, first + size() * (part + 1) / parts };
    }
};

class Attention : Operands {
  public:
    using Operands::Operands;

    void add_to(Plan & plan, int place) {
        // Each layer uses the same memory, which lasts from graph to graph.
        thread_local std::vector<Slice> memory;
        memory.resize(std::max<size_t>(memory.size(), slices));
        shared = &memory;
        const int tiles = divided_up(column_count, TILE);
        const int fitting = SCORES_PER_THREAD / TILE * plan.threads / (slices * heads * tokens);
        round_tiles = std::clamp(fitting, 1, tiles);
        plan.add(place, slices, [*this](int slice) { start(slice); });
        if (column_count <= FEW_ROWS && slices * kv_heads >= plan.threads) {
            return add_whole_heads(plan, place);
        }
        for (int first = 0; first < tiles; first += round_tiles) {
            add_round(plan, place, first);
        }
    }

  private:
    const int kv_heads = heads / group, queries = group * tokens;
    const int head_pieces = divided_up(value_size, BAND);
    int round_tiles = 0;
    std::vector<Slice> * shared = nullptr;

    void add_whole_heads(Plan & plan, int place) const {
        const int cuts = std::min<int>(divided_up(plan.threads, slices), kv_heads);
        plan.add(place, slices * cuts, [=, *this](int task) {
            const int slice = task / cuts;
            const Span some = Span{ 0, kv_heads }.cut(task % cuts, cuts);
            for (int first = 0; first * TILE < column_count; first += round_tiles) {
                score(slice, tiles_of(slice, first), some);
                add_values(slice, first, { some.first * head_pieces, some.end * head_pieces });
            }
        });
    }

    void add_round(Plan & plan, int place, int first_tile) const {
        const int cuts = divided_up(TASKS_PER_THREAD * plan.threads, slices);
        plan.add(place, slices * cuts, [=, *this](int task) {
            // A task has whole rows, which lie together, unless there are too few tiles.
            const int slice = task / cuts, cut = task % cuts;
            const Span tiles = tiles_of(slice, first_tile);
            const int tile_cuts = std::clamp(tiles.size(), 1, cuts);
            const int head_cuts = std::min(kv_heads, cuts / tile_cuts);
            if (cut < tile_cuts * head_cuts) {
                score(slice, tiles.cut(cut / head_cuts, tile_cuts),
                      Span{ 0, kv_heads }.cut(cut % head_cuts, head_cuts));
            }
        });
        const Span pieces = { 0, kv_heads * head_pieces };
        const int stripes =
            std::min<int>(divided_up(STRIPES_PER_THREAD * plan.threads, slices), pieces.size());
        plan.add(place, slices * stripes, [=, *this](int task) {
            add_values(task / stripes, first_tile, pieces.cut(task % stripes, stripes));
        });
    }

    void start(int slice) const {
        Slice & own = (*shared)[slice];
        choose_columns(own, slice);
        own.queries.resize(heads * tokens * key_size);
        for (int i = 0; i < heads * tokens; ++i) {
            const float * from = query(slice, i % tokens, i / tokens);
            for (int d = 0; d < key_size; d += LANES) {
                store(&own.queries[i * key_size + d], load(from + d) * scale);
            }
        }
        grow(own.scores, kv_heads * round_tiles * queries);
        grow(own.sums, kv_heads * head_pieces * queries);
        grow(own.softmaxes, kv_heads * head_pieces * queries);
    }

    template <class Item>
    static void grow(std::vector<Item> & items, size_t size) {
        items.resize(std::max(items.size(), size));
    }

    // The last row is repeated to fill its tile.
    void choose_columns(Slice & own, int slice) const {
        const ggml_fp16_t * last_row = mask_row(slice, tokens - 1);
        const int64_t stride = mask->nb[1] / sizeof(ggml_fp16_t);
        own.columns.resize(column_count);
        int *columns = own.columns.data(), count = 0;
        for (int column = 0, end = column_count; column < end; ++column) {
            bool is_seen = last_row[column] != MASKED;
            for (int back = 1; !is_seen && back < tokens; ++back) {
                is_seen = last_row[column - back * stride] != MASKED;
            }
            columns[count] = column;
            count += is_seen;
        }
        own.columns.resize(count);
        own.rows.resize(GGML_PAD(count, TILE));
        list_rows(own.rows.data(), own.rows.size(), slice, columns, count);
    }

    // Those of the round that begins with `first_tile`.
    Span tiles_of(int slice, int first_tile) const {
        const int tiles = (*shared)[slice].rows.size() / TILE;
        return { first_tile, std::clamp(tiles, first_tile, first_tile + round_tiles) };
    }

    Band * scores_at(Slice & own, int kv_head, int tile) const {
        return &own.scores[(kv_head * round_tiles + tile % round_tiles) * queries];
    }

    // Calls `run` for each tile, which must advance the fetcher `steps` times to get the next.
    template <class Run>
    [[gnu::always_inline]] static void walk(const Slice & own, Span tiles, Fetcher & fetcher,
                                            int steps, Run run) {
        for (int tile = tiles.first; tile < tiles.end; ++tile) {
            const int * rows = &own.rows[tile * TILE];
            if (tile == tiles.first) {
                fetcher.start(rows, TILE, 1);
                fetcher.advance();
            }
            fetcher.start(rows + TILE, tile + 1 < tiles.end ? TILE : 0, steps);
            run(tile, rows);
        }
    }

    void score(int slice, Span tiles, Span some) const {
        Slice & own = (*shared)[slice];
        Fetcher fetcher(head_of(k, some.first, slice), 0, some.size() * key_size);
        thread_local std::vector<Band> memory;
        grow(memory, key_size);
        Band * keys = memory.data();
        const int steps = some.size() * key_size / LANES;
        walk(own, tiles, fetcher, steps, [&](int tile, const int * rows) {
            Band biases[FEWEST_PROMPT_TOKENS];
            for (int token = 0; token < tokens; ++token) {
                read_biases(biases[token], mask_row(slice, token), &own.columns[tile * TILE],
                            own.columns.size() - tile * TILE);
            }
            for (int kv_head = some.first; kv_head < some.end; ++kv_head) {
                Band * scores = scores_at(own, kv_head, tile);
                const Factors factors = { &own.queries[kv_head * queries * key_size], key_size, 1 };
                const CachedHead head = head_of(k, kv_head, slice);
                multiply_keys(scores, factors, queries, head, rows, keys, fetcher);
                for (int i = 0; i < queries; i += tokens) {
                    for (int token = 0; token < tokens; ++token) {
                        for (int v = 0; v < VECTORS; ++v) {
                            Broad & score = scores[i + token].vectors[v];
                            score = scores_of(score, biases[token].vectors[v]);
                        }
                    }
                }
            }
        });
    }

    static void read_biases(Band & to, const ggml_fp16_t * row, const int * columns, int left) {
        if (left >= TILE && columns[TILE - 1] == columns[0] + TILE - 1) {
            for (int i = 0; i < TILE; i += LANES) {
                store(to.lanes + i, load_halves(row + columns[i]));
            }
            return;
        }
        for (int i = 0; i < TILE; ++i) {
            to.lanes[i] = _cvtsh_ss(i < left ? row[columns[i]] : MASKED);
        }
    }

    // Calls `run` for each KV head, with those of the pieces that are its own.
    template <class Run>
    [[gnu::always_inline]] void for_each_head(Span pieces, Run run) const {
        for (int first = pieces.first, end; first < pieces.end; first = end) {
            end = std::min((first / head_pieces + 1) * head_pieces, pieces.end);
            run(first / head_pieces, Span{ first, end });
        }
    }

    void add_values(int slice, int first_tile, Span pieces) const {
        Slice & own = (*shared)[slice];
        if (first_tile == 0) {
            std::fill_n(&own.sums[pieces.first * queries], pieces.size() * queries, Band{});
            for_each_head(pieces, [&](int kv_head, Span some) {
                for (int i = 0; i < queries; ++i) {
                    const int head = kv_head * group + i / tokens;
                    own.softmaxes[some.first * queries + i] = first_softmax(head);
                }
            });
        }
        thread_local std::vector<Band> memory;
        grow(memory, queries);
        Band * weights = memory.data();
        Fetcher fetcher(head_of(v, pieces.first / head_pieces, slice),
                        pieces.first % head_pieces * BAND, pieces.size() * BAND);
        const int steps = pieces.size() * TILE / ROWS_PER_FETCH;
        walk(own, tiles_of(slice, first_tile), fetcher, steps, [&](int tile, const int * rows) {
            for_each_head(pieces, [&](int kv_head, Span some) {
                const Band * scores = scores_at(own, kv_head, tile);
                for (int i = 0; i < queries; ++i) {
                    weights[i] = weigh(own, i, some, scores[i]);
                }
                add_up(&own.softmaxes[some.first * queries], weights);
                const CachedHead head = head_of(v, kv_head, slice);
                head.with_type([&](auto block) {
                    for (int piece = some.first; piece < some.end; ++piece) {
                        add_weighted<decltype(block)>(&own.sums[piece * queries], weights, queries,
                                                      head, rows, piece % head_pieces, fetcher);
                    }
                });
            });
        });
        if ((first_tile + round_tiles) * TILE >= column_count) {
            finish(slice, pieces);
        }
    }

    // Turns one query's scores into weights, and fades its sums if they have a higher peak.
    [[gnu::always_inline]] Band weigh(Slice & own, int index, Span pieces, Band band) const {
        Softmax & softmax = own.softmaxes[pieces.first * queries + index];
        Broad highest = softmax.peak;
        for (const Broad scores : band.vectors) {
            highest = larger(scores, highest);
        }
        if (is_any_above(rounded(highest), softmax.peak)) {
            float peak = highest[0];
            for (int lane = 1; lane < BROAD_LANES; ++lane) {
                peak = std::max<float>(peak, highest[lane]);
            }
            const Broad fade = softmax.rise_to(splat(peak));
            for (int piece = pieces.first; piece < pieces.end; ++piece) {
                for (Broad & sum : own.sums[piece * queries + index].vectors) {
                    sum *= fade;
                }
            }
        }
        for (Broad & scores : band.vectors) {
            scores = softmax.weigh(scores);
        }
        return band;
    }

    // The weights are added one by one, so two queries take turns to hide the wait for each sum.
    void add_up(Softmax * softmaxes, const Band * weights) const {
        for (int first = 0; first < queries; first += 2) {
            const int second = std::min(first + 1, queries - 1);
            float a = softmaxes[first].weight[0], b = softmaxes[second].weight[0];
            for (int row = 0; row < TILE; ++row) {
                a = in_register(a + weights[first].lanes[row]);
                b = in_register(b + weights[second].lanes[row]);
            }
            softmaxes[first].weight = splat(a);
            softmaxes[second].weight = splat(b);
        }
    }

    void finish(int slice, Span pieces) const {
        const Slice & own = (*shared)[slice];
        for_each_head(pieces, [&](int kv_head, Span some) {
            for (int i = 0; i < queries; ++i) {
                float * to = output(slice, i % tokens, kv_head * group + i / tokens);
                const float share = own.softmaxes[some.first * queries + i].share(0);
                for (int piece = some.first; piece < some.end; ++piece) {
                    const int first = piece % head_pieces * BAND;
                    const float * sums = own.sums[piece * queries + i].lanes;
                    for (int d = 0; d < std::min(BAND, value_size - first); d += LANES) {
                        store(to + first + d, load(sums + d) * share);
                    }
                }
            }
        });
    }
};

}  // namespace reply
}  // namespace
