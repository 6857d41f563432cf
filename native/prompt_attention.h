// Flash attention for many tokens of a sequence: prompts, texts to embed, the patches of an image.
//
// Each token has a lane. So keys and values are used as the cache has them, where ggml transposes
// the keys again for every head, and the softmax never sums across a vector.
#pragma once

#include <vector>

#include "attention_operands.h"
#include "bands.h"

namespace {
namespace prompt {

constexpr int TILE = 32;  // rows of the cache; one head's part of them stays in the fastest cache

// Some heads, which share their keys, of one band of tokens.
struct Task {
    int slice, first_token, first_head, heads;
};

// A thread's memory, which lasts from call to call.
struct Scratch {
    std::vector<ggml_fp16_t> bits_of_all, bits_of_any;  // of the band's mask, for each column
    std::vector<int> columns;
    std::vector<float> keys, values;
    std::vector<Band> queries, sums;
    std::vector<Softmax> softmaxes;  // VECTORS for each head
};

class Attention : Operands {
  public:
    using Operands::Operands;

    void add_to(Plan & plan, int place) const {
        const int bands = divided_up(tokens, BAND);
        const int groups = slices * bands * heads / group;
        const int together = groups < TASKS_PER_THREAD * plan.threads ? 1 : group;
        const int parts = heads / together;
        plan.add(place, slices * parts * bands, [=, *this](int index) {
            thread_local Scratch scratch;
            const int band = bands - 1 - index % bands;  // the last tokens see the most
            const int part = index / bands % parts, slice = index / bands / parts;
            run(scratch, { slice, band * BAND, part * together, together });
        });
    }

  private:
    // Lanes past the last token repeat it.
    int token_of(const Task & task, int lane) const {
        return std::min(task.first_token + lane, tokens - 1);
    }

    void run(Scratch & scratch, const Task & task) const {
        choose_columns(scratch, task);
        start(scratch, task);
        const int kv_head = task.first_head / group, count = scratch.columns.size();
        for (int first = 0; first < count; first += TILE) {
            const int * columns = scratch.columns.data() + first;
            int rows[2 * TILE];
            list_rows(rows, 2 * TILE, task.slice, columns, count - first);
            widen(scratch.keys.data(), head_of(k, kv_head, task.slice), rows);
            widen(scratch.values.data(), head_of(v, kv_head, task.slice), rows);
            // The last tile is only as long as it must be: short texts have few others.
            const int length = std::min(TILE, GGML_PAD(count - first, DEPTH));
            Band biases[TILE];
            read_biases(biases, length, scratch, task, columns, count - first);
            for (int head = 0; head < task.heads; ++head) {
                attend(scratch, head, biases, length);
            }
        }
        finish(scratch, task);
    }

    // Those that any of the tokens sees. The rest are never read, and may hold NaN.
    void choose_columns(Scratch & scratch, const Task & task) const {
        const int count = column_count;
        scratch.bits_of_all.assign(count, MASKED);
        scratch.bits_of_any.assign(count, 0);
        ggml_fp16_t *all = scratch.bits_of_all.data(), *any = scratch.bits_of_any.data();
        for (int lane = 0; mask && lane < BAND; ++lane) {
            const ggml_fp16_t * row = mask_row(task.slice, token_of(task, lane));
            for (int column = 0; column < count; ++column) {
                all[column] &= row[column];
                any[column] |= row[column];
            }
        }
        scratch.columns.clear();
        for (int column = 0; column < count; ++column) {
            if (all[column] != MASKED || any[column] != MASKED) {
                scratch.columns.push_back(column);
            }
        }
    }

    void start(Scratch & scratch, const Task & task) const {
        scratch.keys.resize(TILE * key_size + BROAD_LANES);  // A row's last vector may run over.
        scratch.values.resize(TILE * value_size + BROAD_LANES);
        scratch.queries.resize(task.heads * key_size);
        scratch.sums.assign(task.heads * value_size, Band{});
        scratch.softmaxes.resize(task.heads * VECTORS);
        for (int head = 0; head < task.heads; ++head) {
            Band * queries = &scratch.queries[head * key_size];
            for (int lane = 0; lane < BAND; ++lane) {
                const int token = token_of(task, lane);
                const float * from = query(task.slice, token, task.first_head + head);
                for (int d = 0; d < key_size; ++d) {
                    queries[d].lanes[lane] = from[d] * scale;
                }
            }
            const Softmax first = first_softmax(task.first_head + head);
            std::fill_n(&scratch.softmaxes[head * VECTORS], VECTORS, first);
        }
    }

    // One head's part of a tile, as floats. It also fetches the same part of the next tile.
    static void widen(float * to, const CachedHead head, const int * rows) {
        Fetcher fetcher(head, 0, head.size);
        fetcher.start(rows + TILE, TILE, TILE);
        head.with_type([&](auto block) {
            for (int i = 0; i < TILE; ++i, to += head.size) {
                fetcher.advance();
                const auto * row = head.row<decltype(block)>(rows[i]);
                for (int d = 0; d < head.size; d += BROAD_LANES) {
                    store(to + d, widened(row, d, head.size));
                }
            }
        });
    }

    void read_biases(Band * biases, int length, const Scratch & scratch, const Task & task,
                     const int * columns, int left) const {
        for (int i = 0; i < length; ++i) {
            if (i >= left || scratch.bits_of_any[columns[i]] == 0) {
                std::fill_n(biases[i].lanes, BAND, i < left ? 0 : -INFINITY);
                continue;
            }
            const ggml_fp16_t * first = mask_row(task.slice, 0) + columns[i];
            const size_t stride = mask->nb[1] / sizeof(ggml_fp16_t);
            for (int lane = 0; lane < BAND; ++lane) {
                biases[i].lanes[lane] = _cvtsh_ss(first[token_of(task, lane) * stride]);
            }
        }
    }

    void attend(Scratch & scratch, int head, const Band * biases, int length) const {
        Band weights[TILE], fade;
        const Band * queries = &scratch.queries[head * key_size];
        multiply(weights, length, nullptr, { scratch.keys.data(), key_size, 1 }, queries, key_size);
        for (int v = 0; v < VECTORS; ++v) {
            Softmax softmax = scratch.softmaxes[head * VECTORS + v];
            Broad highest = softmax.peak;
            for (int i = 0; i < length; ++i) {
                Broad & score = weights[i].vectors[v];
                score = scores_of(score, biases[i].vectors[v]);
                highest = larger(score, highest);
            }
            fade.vectors[v] = softmax.rise_to(highest);
            for (int i = 0; i < length; ++i) {
                softmax.weight += weights[i].vectors[v] = softmax.weigh(weights[i].vectors[v]);
            }
            scratch.softmaxes[head * VECTORS + v] = softmax;
        }
        const Factors values = { scratch.values.data(), 1, value_size };
        multiply(&scratch.sums[head * value_size], value_size, &fade, values, weights, length);
    }

    void finish(const Scratch & scratch, const Task & task) const {
        for (int head = 0; head < task.heads; ++head) {
            const Band * sums = &scratch.sums[head * value_size];
            for (int lane = 0; lane < std::min(BAND, tokens - task.first_token); ++lane) {
                float * to = output(task.slice, task.first_token + lane, task.first_head + head);
                const Softmax & softmax = scratch.softmaxes[head * VECTORS + lane / BROAD_LANES];
                const float share = softmax.share(lane % BROAD_LANES);
                for (int d = 0; d < value_size; ++d) {
                    to[d] = sums[d].lanes[lane] * share;
                }
            }
        }
    }
};

}  // namespace prompt
}  // namespace
