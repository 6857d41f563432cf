// Flash attention for a few tokens of each sequence: replies, drafts, ends of prompts.
//
// ggml's kernel for these walks the KV cache once for each query head and each token, a row at a
// time. Here each thread walks it once, for its share of the heads. The keys of a tile are
// transposed to give each row a lane, so every sum has the same terms, in the same order, as in
// prompt_attention.h.
#pragma once

#include <vector>

#include "attention_operands.h"
#include "bands.h"
#include "ggml-cpu-impl.h"

namespace {
namespace reply {

constexpr int TILE = BAND;  // rows of the cache
// With this many groups for each thread, it is better to leave them whole than to share evenly.
constexpr int GROUPS_PER_THREAD = 4;

// Some heads of one slice. Its queries are numbered by head, and then by token.
struct Task {
    int slice, first_head, end_head;
};

// A thread's memory, which lasts from call to call.
struct Scratch {
    std::vector<int> columns;  // of the mask
    std::vector<float> queries;
    std::vector<Softmax> softmaxes;  // for each query, with the same in every lane
    std::vector<Band> sums;  // for each band of a value's width, and each query
    std::vector<Band> keys;  // for each dimension
    std::vector<Band> values;  // for each band of a value's width, and each row
    std::vector<Band> biases;  // for each token
    std::vector<Band> weights;  // for each query of a group
};

class Attention : Operands {
  public:
    using Operands::Operands;

    void compute(const ggml_compute_params * params) const {
        thread_local Scratch scratch;
        const int threads = params->nth;
        const bool are_groups_few = slices * heads / group < GROUPS_PER_THREAD * threads;
        const int together = are_groups_few ? 1 : group, parts = heads / together;
        for (int slice = 0; slice < slices; ++slice) {
            // The shares go round, so that the larger ones do not all fall to one thread.
            const int share = (params->ith + slice) % threads;
            const int first = parts * share / threads, end = parts * (share + 1) / threads;
            if (first < end) {
                run(scratch, { slice, first * together, end * together });
            }
        }
    }

  private:
    const int value_bands = (value_size + BAND - 1) / BAND;

    void run(Scratch & scratch, const Task & task) const {
        choose_columns(scratch.columns, task.slice);
        start(scratch, task);
        const int count = scratch.columns.size();
        for (int first = 0; first < count; first += TILE) {
            const int * columns = scratch.columns.data() + first;
            int rows[2 * TILE];
            list_rows(rows, task.slice, columns, count - first);
            for (int token = 0; token < tokens; ++token) {
                const ggml_fp16_t * row = mask_row(task.slice, token);
                read_biases(scratch.biases[token], row, columns, count - first);
            }
            for (int head = task.first_head, end; head < task.end_head; head = end) {
                const int kv_head = head / group;
                end = std::min((kv_head + 1) * group, task.end_head);
                read_keys(scratch.keys.data(), head_of(k, kv_head, task.slice), rows);
                read_values(scratch.values.data(), head_of(v, kv_head, task.slice), rows);
                attend(scratch, (head - task.first_head) * tokens, (end - head) * tokens);
            }
        }
        finish(scratch, task);
    }

    // Those that any token sees. The rest are never read, and may hold NaN.
    void choose_columns(std::vector<int> & columns, int slice) const {
        const ggml_fp16_t * first_row = mask_row(slice, 0);
        const size_t stride = mask->nb[1] / sizeof(ggml_fp16_t);
        columns.clear();
        for (int column = 0; column < column_count; ++column) {
            for (int token = tokens - 1; token >= 0; --token) {
                if (first_row[token * stride + column] != MASKED) {
                    columns.push_back(column);
                    break;
                }
            }
        }
    }

    void start(Scratch & scratch, const Task & task) const {
        const int count = (task.end_head - task.first_head) * tokens;
        scratch.queries.resize(count * key_size);
        scratch.softmaxes.resize(count);
        scratch.sums.assign(value_bands * count, Band{});
        scratch.keys.resize(key_size);
        scratch.values.resize(value_bands * TILE);
        scratch.biases.resize(tokens);
        scratch.weights.resize(group * tokens);
        for (int index = 0; index < count; ++index) {
            const int head = task.first_head + index / tokens;
            const float * from = query(task.slice, index % tokens, head);
            for (int d = 0; d < key_size; d += LANES) {
                store(&scratch.queries[index * key_size + d], load(from + d) * scale);
            }
            scratch.softmaxes[index] = first_softmax(head);
        }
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

    // This and `read_values` also fetch the same head's part of the next tile.
    static void read_keys(Band * to, const CachedHead head, const int * rows) {
        const ggml_fp16_t * keys[TILE];
        for (int i = 0; i < TILE; ++i) {
            keys[i] = head.row(rows[i]);
            head.fetch(rows[TILE + i]);
        }
        for (int d = 0; d < head.size; d += LANES) {
            transpose_halves(to + d, [&](int lane) { return keys[lane] + d; });
        }
    }

    static void read_values(Band * to, const CachedHead head, const int * rows) {
        for (int i = 0; i < TILE; ++i) {
            head.fetch(rows[TILE + i]);
            const ggml_fp16_t * row = head.row(rows[i]);
            for (int d = 0; d < head.size; d += LANES) {
                store(to[d / BAND * TILE + i].lanes + d % BAND, load_halves(row + d));
            }
        }
    }

    // `count` queries, from `first` on, attend to the tile.
    void attend(Scratch & scratch, int first, int count) const {
        Band * weights = scratch.weights.data();
        const Factors queries = { &scratch.queries[first * key_size], key_size, 1 };
        multiply(weights, count, nullptr, queries, scratch.keys.data(), key_size);
        for (int i = 0; i < count; ++i) {
            weigh(scratch, first + i, weights[i], scratch.biases[i % tokens]);
        }
        for (int band = 0; band < value_bands; ++band) {
            const Band * values = &scratch.values[band * TILE];
            multiply(sums_of(scratch, band) + first, count, &ONES, { weights->lanes, BAND, 1 },
                     values, TILE);
        }
    }

    // Turns one query's products with the keys into weights.
    void weigh(Scratch & scratch, int index, Band & band, const Band & biases) const {
        Softmax & softmax = scratch.softmaxes[index];
        Broad highest = softmax.peak;
        for (int v = 0; v < VECTORS; ++v) {
            band.vectors[v] = scores_of(band.vectors[v], biases.vectors[v]);
            highest = larger(band.vectors[v], highest);
        }
        if (is_any_above(rounded(highest), softmax.peak)) {
            float peak = highest[0];
            for (int lane = 1; lane < BROAD_LANES; ++lane) {
                peak = std::max<float>(peak, highest[lane]);
            }
            const Broad fade = softmax.rise_to(splat(peak));
            for (int i = 0; i < value_bands; ++i) {
                for (Broad & sum : sums_of(scratch, i)[index].vectors) {
                    sum *= fade;
                }
            }
        }
        for (Broad & scores : band.vectors) {
            scores = softmax.weigh(scores);
        }
        float weight = softmax.weight[0];
        for (const float each : band.lanes) {
            weight += each;
        }
        softmax.weight = splat(weight);
    }

    static Band * sums_of(Scratch & scratch, int band) {
        return &scratch.sums[band * scratch.softmaxes.size()];
    }

    void finish(Scratch & scratch, const Task & task) const {
        for (size_t index = 0; index < scratch.softmaxes.size(); ++index) {
            float * to = output(task.slice, index % tokens, task.first_head + index / tokens);
            const float share = scratch.softmaxes[index].share(0);
            for (int d = 0; d < value_size; d += LANES) {
                store(to + d, load(sums_of(scratch, d / BAND)[index].lanes + d % BAND) * share);
            }
        }
    }
};

}  // namespace reply
}  // namespace
