// A matrix product, or a batch of them through experts, as our kernels read it.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "ggml-cpu-impl.h"
#include "ggml-impl.h"
#include "lanes.h"
#include "tasks.h"
#include "tensors.h"

namespace {

// One token's way through one matrix.
struct Route {
    const char * input;
    float * output;
};

// Tokens that go through the same matrix, whose weights are read once for all of them.
struct Strip {
    const char * weights;
    const Route * routes;
    int tokens;
};

// Its tables are in the work space, where all threads see them.
class Product {
    const ggml_tensor *result, *weights, *inputs, *experts;

  public:
    const int64_t rows, columns, row_bytes, row_stride, input_count;
    const Tasks tasks;

    Product(const ggml_tensor * result, int threads, char * work_space = nullptr) :
        result(result), weights(result->src[0]), inputs(result->src[1]),
        experts(result->op == GGML_OP_MUL_MAT_ID ? result->src[2] : nullptr), rows(weights->ne[1]),
        columns(weights->ne[0]), row_bytes(ggml_row_size(weights->type, columns)),
        row_stride(weights->nb[1]), input_count(ggml_nrows(inputs)),
        tasks(work_space, threads),
        tables(work_space ? work_space + Tasks::bytes(threads) : nullptr) {}

    // No strip is empty, so there are no more of them than routes.
    size_t table_bytes() const {
        return GGML_PAD(ggml_nrows(result) * (sizeof(Route) + sizeof(Strip)), CACHE_LINE);
    }

    int bands(int band_rows) const { return (rows + band_rows - 1) / band_rows; }
    Strip * strips() const { return reinterpret_cast<Strip *>(routes() + ggml_nrows(result)); }
    char * after_tables() const { return tables + table_bytes(); }

    const float * input(int64_t index) const { return row_at(inputs, index); }

    // Groups the tokens by their matrix, and deals out the bands. One thread does it, before a
    // barrier. `input_at` says where the kernel will find an input.
    template <class InputAt>
    void make_tasks(int band_rows, int most_tokens, InputAt input_at) const {
        thread_local std::vector<int> ends;
        ends.assign(weights->ne[2] * weights->ne[3] + 1, 0);
        for_each_route([&](int64_t matrix, int64_t, float *) { ++ends[matrix + 1]; });
        int64_t count = 0;
        for (size_t matrix = 0; matrix + 1 < ends.size(); ++matrix) {
            const int first = ends[matrix], tokens = ends[matrix + 1];
            const int parts = (tokens + most_tokens - 1) / most_tokens;
            for (int64_t part = 0; part < parts; ++part) {
                const int start = tokens * part / parts, end = tokens * (part + 1) / parts;
                const Route * its = routes() + first + start;
                strips()[count++] = { row_at<char>(weights, matrix * rows), its, end - start };
            }
            ends[matrix + 1] += first;
        }
        tasks.deal(count * bands(band_rows));
        for_each_route([&](int64_t matrix, int64_t input, float * output) {
            routes()[ends[matrix]++] = { reinterpret_cast<const char *>(input_at(input)), output };
        });
    }

  private:
    char * const tables;

    Route * routes() const { return reinterpret_cast<Route *>(tables); }

    template <class Take>
    void for_each_route(Take take) const {
        for (int64_t i3 = 0; i3 < result->ne[3]; ++i3) {
            for (int64_t i2 = 0; i2 < result->ne[2]; ++i2) {
                const int64_t first_input = (i3 * inputs->ne[2] + i2) * inputs->ne[1];
                const int64_t slice = i3 * weights->ne[3] / result->ne[3] * weights->ne[2] +
                                      i2 * weights->ne[2] / result->ne[2];
                for (int64_t i1 = 0; i1 < result->ne[1]; ++i1) {
                    float * output = at<float>(result, i1, i2, i3);
                    if (!experts) {
                        take(slice, first_input + i1, output);
                        continue;
                    }
                    const char * choice = at(experts, i2) + i1 * experts->nb[0];
                    const int32_t expert = *reinterpret_cast<const int32_t *>(choice);
                    GGML_ASSERT(expert >= -1 && expert < weights->ne[2]);
                    if (expert < 0) {
                        std::fill_n(output, rows, 0.0f);  // llama.cpp skips an expert with -1.
                    } else {
                        take(expert, first_input + i1 % inputs->ne[1], output);
                    }
                }
            }
        }
    }
};

// Some rows of one matrix, times one strip. `ahead` is the band that this thread takes next.
struct Task {
    const char *weights, *ahead;
    int64_t first_row, stride;
    int rows;
    const Route * routes;
    int tokens;
    bool is_first;  // of its strip, or of a stretch that this thread has stolen

    template <class Sums>
    void write(int token, const Sums & sums) const {
        float * to = routes[token].output + first_row;
        const size_t size = rows * sizeof(float);
        // With a size that the compiler knows, this is a few stores.
        size == sizeof(Sums) ? std::memcpy(to, &sums, sizeof(Sums)) : std::memcpy(to, &sums, size);
    }
};

// GCC would drop a call that it has not yet inlined.
[[gnu::always_inline]] inline void fetch_line(const char * line) {
    if constexpr (REPEATS_FETCHES) {
        __builtin_prefetch(line + PAGE);
    }
    __builtin_prefetch(line);
}

// For a kernel that goes across the rows, which is slow in a band that nothing has fetched.
inline void fetch_first_band(const Product & product, const Task & task) {
    if (!task.is_first || task.stride != product.row_bytes) {
        return;
    }
    for (int64_t offset = 0; offset < task.rows * task.stride; offset += CACHE_LINE) {
        __builtin_prefetch(task.weights + offset + PAGE);
        static_cast<void>(*static_cast<const volatile char *>(task.weights + offset));
    }
}

// Runs this thread's bands of `size` rows. Every thread must call it, as it starts with the barrier
// after which the tasks and the prepared inputs can be read.
template <class Run>
void for_each_band(const ggml_compute_params * params, const Product & product, int size, Run run) {
    ggml_barrier(params->threadpool);
    const int bands = product.bands(size);
    const Strip * strips = product.strips();
    const auto weights_of = [&](int task) {
        return strips[task / bands].weights + int64_t(task % bands) * size * product.row_stride;
    };
    int expected = -1;
    product.tasks.take(params->ith, [&](int task, int next) {
        const Strip & strip = strips[task / bands];
        const int64_t row = int64_t(task % bands) * size;
        const int rows = std::min<int64_t>(size, product.rows - row);
        const bool is_first = std::exchange(expected, next) != task || !row;
        Task made{ weights_of(task), weights_of(next), row, product.row_stride, rows,
                   strip.routes, strip.tokens, is_first };
        if (rows < size) {
            // The kernels read whole bands, and nothing may lie after the matrix.
            thread_local std::vector<char> padded;
            padded.assign(size * product.row_bytes, 0);
            for (int i = 0; i < rows; ++i) {
                std::memcpy(&padded[i * product.row_bytes], made.weights + i * made.stride,
                            product.row_bytes);
            }
            made.weights = padded.data();
            made.stride = product.row_bytes;
        }
        run(made);
    });
}

}  // namespace
