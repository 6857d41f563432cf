// Flash attention for a few tokens of each sequence: replies, drafts, ends of prompts.
//
// ggml's kernel for these walks the KV cache once for each query head and each token, a row at a
// time. This one walks it once in all. Each thread takes a share of the rows, and their partial
// softmaxes are then merged.
#pragma once

#include <atomic>
#include <cfloat>
#include <vector>

#include "attention_operands.h"
#include "ggml-cpu-impl.h"

namespace {
namespace reply {

// What one share holds for one head of one token.
struct Partial {
    float peak = -FLT_MAX;  // the highest score; finite, so that masked ones weigh 0 and not NaN
    float weight = 0;  // of all scores so far, relative to the peak
};

// The memory for one share, which lasts from call to call.
struct Scratch {
    std::vector<Partial> partials;
    std::vector<int> columns;  // of the mask
    std::vector<float> floats;
    float * sums;  // of values by weight, for each partial
    float * keys;
    float * values;
    float * biases;  // for each token, and each row of the tile
};

// sum = sum * fade + the values by their weights, for COUNT vectors of the head's width.
template <int COUNT>
void add_values(float * sum, float fade, const float * weights, const float * values, int stride) {
    Lanes sums[COUNT];
    for (int i = 0; i < COUNT; ++i) {
        sums[i] = load(sum + i * LANES) * fade;
    }
    for (int row = 0; row < TILE; ++row, values += stride) {
        for (int i = 0; i < COUNT; ++i) {
            sums[i] += load(values + i * LANES) * weights[row];
        }
    }
    for (int i = 0; i < COUNT; ++i) {
        store(sum + i * LANES, sums[i]);
    }
}

// The rows are cut into this many shares, so that giving up a thread changes no sum's rounding.
int most_threads_yet(int threads) {
    static std::atomic<int> most;
    if (threads > most) {
        most = threads;
    }
    return most;
}

class Attention : Operands {
  public:
    using Operands::Operands;

    void compute(const ggml_compute_params * params) const {
        thread_local std::vector<Scratch> scratches;
        const int thread = params->ith, threads = params->nth, shares = most_threads_yet(threads);
        scratches.resize((shares + threads - 1) / threads);
        const auto team = static_cast<const Scratch **>(params->wdata);
        for (int share = thread; share < shares; share += threads) {
            Scratch & scratch = scratches[share / threads];
            team[share] = &scratch;
            clear(scratch);
            for (int slice = 0; slice < slices; ++slice) {
                // The shares go round, so that short sequences do not all fall to one thread.
                choose_columns(scratch.columns, slice, (share + slice) % shares, shares);
                for (size_t first = 0; first < scratch.columns.size(); first += TILE) {
                    attend_to_tile(scratch, slice, first);
                }
            }
        }
        ggml_barrier(params->threadpool);
        const int end = outputs * (thread + 1) / threads;
        for (int output = outputs * thread / threads; output < end; ++output) {
            merge(team, shares, output);
        }
    }

  private:
    const int outputs = slices * tokens * heads;

    void clear(Scratch & scratch) const {
        const size_t sum_count = size_t(outputs) * value_size;
        const size_t needed = LANES + sum_count + TILE * (key_size + value_size + tokens);
        scratch.floats.resize(std::max(scratch.floats.size(), needed));
        const auto address = reinterpret_cast<uintptr_t>(scratch.floats.data());
        scratch.sums = reinterpret_cast<float *>(GGML_PAD(address, sizeof(Lanes)));
        scratch.keys = scratch.sums + sum_count;
        scratch.values = scratch.keys + TILE * key_size;
        scratch.biases = scratch.values + TILE * value_size;
        std::fill_n(scratch.sums, sum_count, 0.0f);
        scratch.partials.assign(outputs, Partial{});
    }

    // A share of those that any token sees. The rest are never read, and may hold NaN.
    void choose_columns(std::vector<int> & columns, int slice, int share, int shares) const {
        const ggml_fp16_t * first_row = mask_row(slice, 0);
        const size_t stride = mask->nb[1] / sizeof(ggml_fp16_t);
        const auto is_seen = [&](int column) {
            for (int token = tokens - 1; token >= 0; --token) {
                if (first_row[token * stride + column] != MASKED) {
                    return true;
                }
            }
            return false;
        };
        int begin = 0, end = column_count;
        while (end > 0 && !is_seen(end - 1)) {
            --end;
        }
        while (begin < end && !is_seen(begin)) {
            ++begin;
        }
        const int tiles = (end - begin + TILE - 1) / TILE;
        end = std::min(end, begin + tiles * (share + 1) / shares * TILE);
        columns.clear();
        for (int column = begin + tiles * share / shares * TILE; column < end; ++column) {
            if (is_seen(column)) {
                columns.push_back(column);
            }
        }
    }

    void attend_to_tile(Scratch & scratch, int slice, size_t first) const {
        const int * columns = scratch.columns.data() + first;
        const int left = scratch.columns.size() - first;
        int rows[2 * TILE];
        list_rows(rows, slice, columns, left);
        for (int token = 0; token < tokens; ++token) {
            read_biases(scratch.biases + token * TILE, mask_row(slice, token), columns, left);
        }
        for (int kv_head = 0; kv_head < k->ne[2]; ++kv_head) {
            widen(scratch.keys, LANES, TILE, k, rows, kv_head, slice);
            widen(scratch.values, value_size, 1, v, rows, kv_head, slice);
            for (int token = 0; token < tokens; ++token) {
                for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
                    attend(scratch, slice, token, head);
                }
            }
        }
    }

    static void read_biases(float * to, const ggml_fp16_t * row, const int * columns, int count) {
        if (count >= TILE && columns[TILE - 1] == columns[0] + TILE - 1) {
            for (int i = 0; i < TILE; i += LANES) {
                store(to + i, load_halves(row + columns[i]));
            }
            return;
        }
        for (int i = 0; i < TILE; ++i) {
            to[i] = _cvtsh_ss(i < count ? row[columns[i]] : MASKED);
        }
    }

    Lanes score(const float * query, const float * keys) const {
        Lanes products[LANES];
        for (int row = 0; row < LANES; ++row) {
            products[row] = load(query) * load(keys + row * LANES);
        }
        for (int d = LANES; d < key_size; d += LANES) {
            for (int row = 0; row < LANES; ++row) {
                products[row] += load(query + d) * load(keys + d * TILE + row * LANES);
            }
        }
        return capped(totals(products) * scale);
    }

    void attend(Scratch & scratch, int slice, int token, int head) const {
        const float * asked = query(slice, token, head);
        const float * biases = scratch.biases + token * TILE;
        const int index = (slice * tokens + token) * heads + head;
        Partial & partial = scratch.partials[index];
        alignas(Lanes) float weights[TILE];
        Lanes peaks = splat(partial.peak);
        for (int i = 0; i < TILE; i += LANES) {
            const Lanes scores = score(asked, scratch.keys + i * LANES) + load(biases + i);
            store(weights + i, scores);
            peaks = larger(scores, peaks);
        }
        const float peak = largest(peaks);
        const float fade = peak == partial.peak ? 1 : exponential(splat(partial.peak - peak))[0];
        Lanes weight = splat(0);
        for (int i = 0; i < TILE; i += LANES) {
            const Lanes part = exponential(load(weights + i) - peak);
            store(weights + i, part);
            weight += part;
        }
        partial = { peak, partial.weight * fade + total(weight) };
        float * sum = scratch.sums + size_t(index) * value_size;
        int d = 0;
        for (; d + 8 * LANES <= value_size; d += 8 * LANES) {
            add_values<8>(sum + d, fade, weights, scratch.values + d, value_size);
        }
        for (; d < value_size; d += LANES) {
            add_values<1>(sum + d, fade, weights, scratch.values + d, value_size);
        }
    }

    void merge(const Scratch * const * team, int shares, int index) const {
        float peak = sink(index % heads), weight = 0;
        for (int share = 0; share < shares; ++share) {
            peak = std::max(peak, team[share]->partials[index].peak);
        }
        const auto output = reinterpret_cast<float *>(at(result, index, 0, 0));
        std::fill_n(output, value_size, 0.0f);
        for (int share = 0; share < shares; ++share) {
            const Partial partial = team[share]->partials[index];
            const float * sum = team[share]->sums + size_t(index) * value_size;
            const float fade = exponential(splat(partial.peak - peak))[0];
            weight += partial.weight * fade;
            for (int d = 0; d < value_size; d += LANES) {
                store(output + d, load(output + d) + load(sum + d) * fade);
            }
        }
        weight += exponential(splat(sink(index % heads) - peak))[0];
        for (int d = 0; d < value_size; d += LANES) {
            store(output + d, load(output + d) * (weight == 0 ? 0 : 1 / weight));
        }
    }
};

}  // namespace reply
}  // namespace
