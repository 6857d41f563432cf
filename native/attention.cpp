// Flash attention on the CPU, for a few tokens of each sequence: replies, drafts, ends of prompts.
//
// ggml's kernel for these walks the KV cache once for each query head and each token, a row at a
// time. This one walks it once in all, in the order in which it lies in memory. Each thread takes a
// share of the rows, and their partial softmaxes are then merged. What it does not cover goes to ggml.

#include "ggml-cpu-impl.h"
#include "ops.h"
#include "vec.h"

extern "C" void puna_attention(const ggml_compute_params * params, ggml_tensor * result);

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && !defined(_MSC_VER)

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

#include "lanes.h"

namespace {

constexpr int TILE = 32;  // rows of the cache; one head's part of them stays in the fastest cache
constexpr int WIDEST = 63;  // tokens of one sequence; from here on ggml has a kernel of its own
constexpr int CACHE_LINE = 64;
constexpr ggml_fp16_t MASKED = 0xfc00;  // minus infinity

// What one thread has found for one head of one token.
struct Partial {
    float peak = -INFINITY;  // the highest score, to which the weights are relative
    float weight = 0;
};

// A thread's memory, which lasts from call to call.
struct Scratch {
    std::vector<Partial> partials;
    std::vector<int> columns;  // of the mask
    std::vector<float> floats;
    float * sums;  // of values by weight, for each partial
    float * keys;
    float * values;
    float * biases;  // for each token, and each row of the tile
};

const char * at(const ggml_tensor * tensor, int64_t i1, int64_t i2, int64_t i3) {
    const size_t * stride = tensor->nb;
    return static_cast<const char *>(tensor->data) + i1 * stride[1] + i2 * stride[2] + i3 * stride[3];
}

// sum = sum * fade + the values by their weights, for COUNT vectors of the head's width.
template <int COUNT>
void add_values(float * sum, float fade, const float * weights, const float * values, int stride) {
    Lanes even[COUNT], odd[COUNT];  // two sets, so that no addition waits for the one before
    for (int i = 0; i < COUNT; ++i) {
        even[i] = load(sum + i * LANES) * fade;
        odd[i] = splat(0);
    }
    for (int row = 0; row < TILE; row += 2, values += 2 * stride) {
        for (int i = 0; i < COUNT; ++i) {
            even[i] += load(values + i * LANES) * weights[row];
            odd[i] += load(values + stride + i * LANES) * weights[row + 1];
        }
    }
    for (int i = 0; i < COUNT; ++i) {
        store(sum + i * LANES, even[i] + odd[i]);
    }
}

class Attention {
  public:
    explicit Attention(ggml_tensor * result) :
        result(result), q(result->src[0]), k(result->src[1]), v(result->src[2]),
        mask(result->src[3]), sinks(result->src[4]), row_lists(result->src[5]),
        key_size(k->ne[0]), value_size(v->ne[0]), tokens(q->ne[1]), heads(q->ne[2]),
        outputs(q->ne[3] * tokens * heads), scale(ggml_get_op_params_f32(result, 0)),
        cap(ggml_get_op_params_f32(result, 2)) {}

    bool is_covered() const {
        const bool has_alibi = ggml_get_op_params_f32(result, 1) > 0;
        return q->type == GGML_TYPE_F32 && k->type == GGML_TYPE_F16 && v->type == GGML_TYPE_F16 &&
               tokens <= WIDEST && key_size % LANES == 0 && value_size % LANES == 0 &&
               k->ne[2] == v->ne[2] && k->ne[3] == v->ne[3] && mask && mask->ne[2] == 1 &&
               mask->type == GGML_TYPE_F16 && !has_alibi;
    }

    void compute(const ggml_compute_params * params) const {
        thread_local Scratch scratch;
        prepare(scratch);
        for (int slice = 0; slice < q->ne[3]; ++slice) {
            choose_columns(scratch.columns, slice, params->ith, params->nth);
            for (size_t first = 0; first < scratch.columns.size(); first += TILE) {
                attend_to_tile(scratch, slice, first);
            }
        }
        const auto team = static_cast<const Scratch **>(params->wdata);
        team[params->ith] = &scratch;
        ggml_barrier(params->threadpool);
        const int end = outputs * (params->ith + 1) / params->nth;
        for (int output = outputs * params->ith / params->nth; output < end; ++output) {
            merge(team, params->nth, output);
        }
    }

  private:
    ggml_tensor * result;
    const ggml_tensor *q, *k, *v, *mask, *sinks, *row_lists;
    const int key_size, value_size, tokens, heads, outputs;
    const float scale, cap;

    void prepare(Scratch & scratch) const {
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

    const ggml_fp16_t * mask_row(int slice, int token) const {
        return reinterpret_cast<const ggml_fp16_t *>(at(mask, token, 0, slice % mask->ne[3]));
    }

    // This thread's share of those that any token sees. The rest are never read, and may hold NaN.
    void choose_columns(std::vector<int> & columns, int slice, int thread, int threads) const {
        const auto is_seen = [&](int column) {
            for (int token = tokens - 1; token >= 0; --token) {
                if (mask_row(slice, token)[column] != MASKED) {
                    return true;
                }
            }
            return false;
        };
        int64_t begin = 0, end = row_lists ? row_lists->ne[0] : k->ne[1];
        while (end > 0 && !is_seen(end - 1)) {
            --end;
        }
        while (begin < end && !is_seen(begin)) {
            ++begin;
        }
        const int64_t tiles = (end - begin + TILE - 1) / TILE;
        const int share = (thread + slice) % threads;  // so that short sequences spread out
        const int64_t stop = std::min(end, begin + tiles * (share + 1) / threads * TILE);
        columns.clear();
        for (int column = begin + tiles * share / threads * TILE; column < stop; ++column) {
            if (is_seen(column)) {
                columns.push_back(column);
            }
        }
    }

    void attend_to_tile(Scratch & scratch, int slice, size_t first) const {
        const std::vector<int> & columns = scratch.columns;
        const auto list = row_lists ? reinterpret_cast<const int32_t *>(at(row_lists, slice, 0, 0)) : nullptr;
        int rows[2 * TILE];  // this tile's and the next one's; the last is repeated to fill them
        for (size_t i = 0; i < 2 * TILE; ++i) {
            const int column = columns[std::min(first + i, columns.size() - 1)];
            rows[i] = list ? list[column] : column;
        }
        for (int token = 0; token < tokens; ++token) {
            const ggml_fp16_t * biases = mask_row(slice, token);
            for (size_t i = 0; i < TILE; ++i) {
                const bool is_real = first + i < columns.size();
                scratch.biases[token * TILE + i] = _cvtsh_ss(is_real ? biases[columns[first + i]] : MASKED);
            }
        }
        const int group = heads / k->ne[2], stream = slice / (q->ne[3] / k->ne[3]);
        for (int kv_head = 0; kv_head < k->ne[2]; ++kv_head) {
            widen(scratch.keys, LANES, TILE, k, rows, kv_head, stream);
            widen(scratch.values, value_size, 1, v, rows, kv_head, stream);
            for (int token = 0; token < tokens; ++token) {
                for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
                    attend(scratch, slice, token, head);
                }
            }
        }
    }

    // One head's part of a tile, as floats. It also fetches the same part of the next tile.
    static void widen(float * to, int row_step, int vector_step, const ggml_tensor * cache,
                      const int * rows, int kv_head, int stream) {
        const char * base = at(cache, 0, kv_head, stream);
        const size_t stride = cache->nb[1];
        const int size = cache->ne[0];
        for (int i = 0; i < TILE; ++i, to += row_step) {
            const char * row = base + rows[i] * stride, * later = base + rows[TILE + i] * stride;
            for (size_t offset = 0; offset < size * sizeof(ggml_fp16_t); offset += CACHE_LINE) {
                _mm_prefetch(later + offset, _MM_HINT_T1);
            }
            for (int d = 0; d < size; d += LANES) {
                store(to + d * vector_step, load_halves(row + d * sizeof(ggml_fp16_t)));
            }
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
        const Lanes scores = totals(products) * scale;
        if (cap == 0) {
            return scores;
        }
        return cap - 2 * cap / (ggml_v_expf(scores * (2 / cap)) + 1.0f);  // cap * tanh(scores / cap)
    }

    void attend(Scratch & scratch, int slice, int token, int head) const {
        const auto query = reinterpret_cast<const float *>(at(q, token, head, slice));
        const int output = (slice * tokens + token) * heads + head;
        Partial & partial = scratch.partials[output];
        alignas(Lanes) float weights[TILE];
        Lanes peaks = splat(partial.peak);
        for (int i = 0; i < TILE; i += LANES) {
            const Lanes scores =
                score(query, scratch.keys + i * LANES) + load(scratch.biases + token * TILE + i);
            store(weights + i, scores);
            peaks = larger(scores, peaks);
        }
        // Finite, so that a tile which this token cannot see gets weights of zero and not NaN.
        const float peak = std::max(largest(peaks), -FLT_MAX);
        const float fade = peak == partial.peak ? 1 : expf(partial.peak - peak);
        Lanes weight = splat(0);
        for (int i = 0; i < TILE; i += LANES) {
            const Lanes part = ggml_v_expf(load(weights + i) - peak);
            store(weights + i, part);
            weight += part;
        }
        partial = { peak, partial.weight * fade + total(weight) };
        float * sum = scratch.sums + size_t(output) * value_size;
        int d = 0;
        for (; d + 4 * LANES <= value_size; d += 4 * LANES) {
            add_values<4>(sum + d, fade, weights, scratch.values + d, value_size);
        }
        for (; d < value_size; d += LANES) {
            add_values<1>(sum + d, fade, weights, scratch.values + d, value_size);
        }
    }

    void merge(const Scratch * const * team, int threads, int output) const {
        // A sink takes a share of the weight and adds no value.
        const float sink = sinks ? static_cast<const float *>(sinks->data)[output % heads] : -INFINITY;
        float peak = std::max(sink, -FLT_MAX);
        for (int thread = 0; thread < threads; ++thread) {
            peak = std::max(peak, team[thread]->partials[output].peak);
        }
        float weight = expf(sink - peak);
        auto sum = reinterpret_cast<float *>(static_cast<char *>(result->data) + output * result->nb[1]);
        std::fill_n(sum, value_size, 0.0f);
        for (int thread = 0; thread < threads; ++thread) {
            const Partial partial = team[thread]->partials[output];
            const float fade = expf(partial.peak - peak);
            weight += partial.weight * fade;
            ggml_vec_mad_f32(value_size, sum, team[thread]->sums + size_t(output) * value_size, fade);
        }
        ggml_vec_scale_f32(value_size, sum, weight == 0 ? 0 : 1 / weight);
    }
};

}  // namespace

void puna_attention(const ggml_compute_params * params, ggml_tensor * result) {
    const Attention attention(result);
    if (attention.is_covered() && !params->use_ref) {
        attention.compute(params);
    } else {
        ggml_compute_forward_flash_attn_ext(params, result);
    }
}

#else

void puna_attention(const ggml_compute_params * params, ggml_tensor * result) {
    ggml_compute_forward_flash_attn_ext(params, result);
}

#endif
