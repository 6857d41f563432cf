// The gated delta rule, which is the recurrent layer of Qwen3.5, Qwen3-Next and Kimi Linear.
//
// llama.cpp copies each sequence's state out of the cache, ggml copies it again and makes four
// passes over it for each token, and a last copy puts it back. Here it is changed where it lies.
// Each row of a head's state depends on no other, so a few rows at a time stay in the fastest cache
// while several tokens pass. Every token takes the same step, so the batch changes no bit.
#pragma once

#include "plan.h"
#include "softmax.h"

namespace {
namespace delta_rule {

constexpr int SIZE = 128;  // of a key and of a value, in every such model
constexpr int PARTS = SIZE / BROAD_LANES;  // vectors in a row of the state
constexpr int ROWS = BROAD_LANES;  // that take a step together
constexpr int BURST = 8;  // tokens that pass while those rows are in the fastest cache

// One head's operands for one token.
struct Token {
    Broad decay[PARTS], key[PARTS], decayed_key[PARTS], query[PARTS], value[PARTS];
    float beta;
};

// The sums of neighbouring lanes: first those of `a`, and then those of `b`.
inline Broad add_neighbours(Broad a, Broad b) {
#ifdef __AVX512BW__
    const BroadIntegers even = { 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30 };
    return _mm512_permutex2var_ps(a, __m512i(even), b) +
           _mm512_permutex2var_ps(a, __m512i(even + 1), b);
#else
    return Broad(_mm256_permute4x64_pd(__m256d(_mm256_hadd_ps(a, b)), 0xd8));
#endif
}

// Lane `i` of the result is the sum of the lanes of vector `i`.
template <int COUNT = ROWS>
[[gnu::always_inline]] inline Broad sum_each(const Broad * vectors) {
    if constexpr (COUNT == 1) {
        return *vectors;
    } else {
        constexpr int HALF = COUNT / 2;
        return add_neighbours(sum_each<HALF>(vectors), sum_each<HALF>(vectors + HALF));
    }
}

// Gives the outputs of ROWS rows. If `ahead` is set, it fetches as many rows from there.
inline Broad step(const Token & token, int row, const float * from, float * to,
                  const float * ahead) {
    const auto fetch = [&](int half, int part) {
        for (int i = 0; ahead && i < ROWS * BROAD_LANES / 2; i += CACHE_LINE / sizeof(float)) {
            _mm_prefetch(ahead + (half * PARTS + part) * ROWS * BROAD_LANES / 2 + i, _MM_HINT_T1);
        }
    };
    Broad recalled[ROWS] = {}, outputs[ROWS] = {};
#pragma GCC unroll 1
    for (int part = 0; part < PARTS; ++part) {
        fetch(0, part);
        for (int i = 0; i < ROWS; ++i) {
            const Broad state = load_broad(from + i * SIZE + part * BROAD_LANES);
            recalled[i] = fused(state, token.decayed_key[part], recalled[i]);
        }
    }
    float deltas[ROWS];
    store(deltas, (token.value[row / ROWS] - sum_each(recalled)) * token.beta);
#pragma GCC unroll 1
    for (int part = 0; part < PARTS; ++part) {
        fetch(1, part);
        const Broad decay = token.decay[part], key = token.key[part], query = token.query[part];
        for (int i = 0; i < ROWS; ++i) {
            const int offset = i * SIZE + part * BROAD_LANES;
            const Broad state = fused(splat(deltas[i]), key, load_broad(from + offset) * decay);
            store(to + offset, state);
            outputs[i] = fused(state, query, outputs[i]);
        }
    }
    return sum_each(outputs);
}

// A snapshot is seldom read again, so it bypasses the caches, and its place is not read first.
inline void write_snapshot(const float * from, float * to) {
    for (int i = 0; i < ROWS * SIZE; i += 4) {
        _mm_stream_ps(to + i, _mm_loadu_ps(from + i));
    }
}

// Where the sequences' states lie. Strides are in floats.
struct States {
    std::vector<const float *> before;
    float * after;  // Snapshot `k` is the state `k` tokens before the last, to take a draft back.
    int64_t sequence_stride, snapshot_stride;
};

class Rule {
  public:
    const ggml_tensor *result, *q, *k, *v, *gates, *betas, *first_states;
    const int heads, tokens, sequences, snapshots;
    const int64_t state_size, output_size;
    States states;

    // The result has the outputs, and then the snapshots.
    explicit Rule(const ggml_tensor * result) :
        result(result), q(result->src[0]), k(result->src[1]), v(result->src[2]),
        gates(result->src[3]), betas(result->src[4]), first_states(result->src[5]),
        heads(v->ne[1]), tokens(v->ne[2]), sequences(v->ne[3]),
        snapshots(std::min(tokens, ggml_get_op_params_i32(result, 0))),
        state_size(heads * SIZE * SIZE), output_size(ggml_nelements(v)),
        states{ {}, at<float>(result, 0) + output_size, state_size, state_size * sequences } {
        for (int sequence = 0; sequence < sequences; ++sequence) {
            states.before.push_back(at<float>(first_states, 0, 0, sequence));
        }
    }

    void run(int sequence, int head, int first_row, int end_row) const {
        const float * before = states.before[sequence] + head * SIZE * SIZE;
        float * after = states.after + sequence * states.sequence_stride + head * SIZE * SIZE;
        Token burst[BURST];
        for (int first = 0; first < tokens; first += BURST) {
            const int end = std::min(first + BURST, tokens);
            for (int token = first; token < end; ++token) {
                read(burst[token - first], sequence, token, head);
            }
            for (int row = first_row; row < end_row; row += ROWS) {
                float * rows = after + row * SIZE;
                for (int token = first; token < end; ++token) {
                    const float * from = token ? rows : before + row * SIZE;
                    const float * ahead = token ? nullptr : from + ROWS * SIZE;
                    store(output(sequence, token, head) + row,
                          step(burst[token - first], row, from, rows, ahead));
                    if (const int age = tokens - 1 - token; 0 < age && age < snapshots) {
                        write_snapshot(rows, rows + age * states.snapshot_stride);
                    }
                }
            }
        }
        _mm_sfence();
    }

  private:
    float * output(int64_t sequence, int token, int head) const {
        return at<float>(result, sequence * tokens + token) + head * SIZE;
    }

    void read(Token & to, int sequence, int token, int head) const {
        const auto row_of = [&](const ggml_tensor * x) {
            return at<float>(x, head % x->ne[1], token, sequence / (sequences / x->ne[3]));
        };
        const float *query = row_of(q), *key = row_of(k), *value = row_of(v), *gate = row_of(gates);
        const Broad head_decay = exponential(splat(*gate));
        for (int part = 0, i = 0; part < PARTS; ++part, i += BROAD_LANES) {
            to.decay[part] = gates->ne[0] == 1 ? head_decay : exponential(load_broad(gate + i));
            to.key[part] = load_broad(key + i);
            to.decayed_key[part] = to.key[part] * to.decay[part];
            to.query[part] = load_broad(query + i) * (1 / std::sqrt(float(SIZE)));
            to.value[part] = load_broad(value + i);
        }
        to.beta = *row_of(betas);
    }
};

// If the next node only copies the new states to the cache, they are written there at once.
void write_to_cache(Plan & plan, int place, Rule & rule) {
    const std::vector<int> readers = plan.readers(place);
    if (readers.empty() || readers[0] != plan.next(place) || plan[readers[0]]->op != GGML_OP_CPY) {
        return;
    }
    const ggml_tensor *from = plan[readers[0]]->src[0], *cells = plan[readers[0]]->src[1];
    const auto reads_states = [&](const ggml_tensor * x) {
        return x && (x == rule.result || x->view_src == rule.result) &&
               x->view_offs + ggml_nbytes(x) > rule.output_size * sizeof(float);
    };
    const auto needs_states = [&](int reader) {
        return std::any_of(plan[reader]->src, plan[reader]->src + GGML_MAX_SRC, reads_states);
    };
    const bool is_cache = cells->view_src && cells->view_src->op == GGML_OP_NONE;
    if (is_cache && from->data == rule.states.after && ggml_is_contiguous(from) &&
        cells->type == GGML_TYPE_F32 && cells->ne[0] == rule.state_size &&
        cells->ne[1] == rule.sequences && cells->ne[2] == rule.snapshots &&
        std::none_of(readers.begin() + 1, readers.end(), needs_states)) {
        rule.states.after = at<float>(cells, 0);
        rule.states.sequence_stride = cells->nb[1] / sizeof(float);
        rule.states.snapshot_stride = cells->nb[2] / sizeof(float);
        plan.drop(readers[0]);
    }
}

// Whether the state at `before` is overwritten by another sequence than this one.
bool is_overwritten(const Rule & rule, const float * before, int sequence) {
    for (int age = 0; age < rule.snapshots; ++age) {
        const int64_t offset = before - (rule.states.after + age * rule.states.snapshot_stride);
        if (0 <= offset && offset < rule.sequences * rule.states.sequence_stride &&
            offset != sequence * rule.states.sequence_stride) {
            return true;
        }
    }
    return false;
}

// If the first states were gathered from the cache for this node alone, they are read from there.
// That is not so in a step in which sequences change their cells.
void read_from_cache(Plan & plan, int place, Rule & rule) {
    const ggml_tensor * gathered = rule.first_states->view_src;
    if (!gathered || gathered->op != GGML_OP_GET_ROWS || gathered->ne[0] != rule.state_size ||
        !ggml_is_vector(gathered->src[1]) || gathered->ne[1] != rule.sequences) {
        return;
    }
    const ggml_tensor *cells = gathered->src[0], *indices = gathered->src[1];
    const ggml_tensor * cache = cells->view_src ? cells->view_src : cells;
    int gather = place - 1;
    for (; gather >= 0 && plan[gather] != gathered; --gather) {
        if (computes(plan[gather]) && plan[gather]->view_src == cache) {
            return;
        }
    }
    if (gather < 0 || plan.readers(gather) != std::vector{ place } || cache->op != GGML_OP_NONE ||
        cells->type != GGML_TYPE_F32 || indices->op != GGML_OP_NONE) {
        return;
    }
    std::vector<const float *> before;
    for (int sequence = 0; sequence < rule.sequences; ++sequence) {
        before.push_back(at<float>(cells, at<int32_t>(indices, 0)[sequence]));
        if (is_overwritten(rule, before.back(), sequence)) {
            return;
        }
    }
    rule.states.before = before;
    plan.drop(gather);
}

void add_to(Plan & plan, int place) {
    if (plan[place]->src[0]->ne[0] != SIZE || plan[place]->src[2]->ne[0] != SIZE) {
        return;
    }
    Rule rule(plan[place]);
    write_to_cache(plan, place, rule);
    read_from_cache(plan, place, rule);
    const int states = rule.sequences * rule.heads;
    int cuts = 1;  // of a head's rows
    while (cuts < SIZE / ROWS && states * cuts < TASKS_PER_THREAD * plan.threads) {
        cuts *= 2;
    }
    plan.add(place, states * cuts, [=](int task) {
        const int cut = task % cuts, head = task / cuts;
        rule.run(head / rule.heads, head % rule.heads, SIZE / cuts * cut, SIZE / cuts * (cut + 1));
    });
}

}  // namespace delta_rule
}  // namespace
