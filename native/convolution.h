// The short convolution over time with which a recurrent layer begins.
//
// llama.cpp joins each channel's last inputs and its new ones into a row. That transposes the
// tokens, ggml's convolution transposes them back, and both go number by number. If only our kernels
// read the joined tensor, it has a row for each token instead, and channels fill the lanes.
#pragma once

#include <cmath>

#include "plan.h"

namespace {
namespace convolution {

constexpr int CHANNELS = 512;  // of a task

// Some channels of one sequence.
struct Task {
    int sequence, first, count;
};

// The compiler makes vectors of these plain loops, as it knows the number of taps.
template <int TAPS>
class Joined {
  public:
    explicit Joined(const ggml_tensor * joined) :
        joined(joined), channels(joined->ne[1]), tokens(joined->ne[0] - PAST) {}

    void add_to(Plan & plan, int place) const {
        const std::vector<int> readers = plan.readers(place);
        const auto is_ours = [&](int at) { return convolves(plan[at]) || keeps_past(plan[at]); };
        if (readers.empty() || !std::all_of(readers.begin(), readers.end(), is_ours)) {
            return;
        }
        add(plan, place, &Joined::join);
        for (const int reader : readers) {
            add(plan, reader, convolves(plan[reader]) ? &Joined::convolve : &Joined::keep_past);
        }
    }

  private:
    static constexpr int PAST = TAPS - 1;  // inputs of each channel that the cache keeps
    const ggml_tensor * joined;
    const int64_t channels, tokens;

    void add(Plan & plan, int place, void (Joined::*run)(const ggml_tensor *, Task) const) const {
        const int cuts = divided_up(channels, CHANNELS);
        const int64_t count = cuts * joined->ne[2];
        plan.add_each(place, count, CHANNELS * tokens, [=, *this, node = plan[place]](int item) {
            const int first = item % cuts * CHANNELS;
            (this->*run)(node, { item / cuts, first, std::min<int>(CHANNELS, channels - first) });
        });
    }

    float * row(Task task, int64_t time) const {
        return at<float>(joined, 0, task.sequence) + time * channels + task.first;
    }

    bool convolves(const ggml_tensor * node) const {
        return node->op == GGML_OP_SSM_CONV && node->src[0] == joined &&
               node->src[1]->type == GGML_TYPE_F32 && node->src[1]->ne[0] == TAPS &&
               ggml_is_contiguous(node->src[1]);
    }

    // The cache gets the last inputs by a copy, or one snapshot of them for each token of a draft.
    bool keeps_past(const ggml_tensor * node) const {
        const ggml_tensor * from = node->src[0];
        const int channel_axis = node->op == GGML_OP_CPY ? 1 : 2;
        const auto spans = [&](int axis) {
            return from->ne[channel_axis + axis] == joined->ne[1 + axis] &&
                   from->nb[channel_axis + axis] == joined->nb[1 + axis];
        };
        if (node->type != GGML_TYPE_F32 || from->view_src != joined || from->ne[0] != PAST ||
            from->nb[0] != sizeof(float) || !spans(0) || !spans(1)) {
            return false;
        }
        if (node->op == GGML_OP_CPY) {
            return ggml_is_contiguous(node) || (node->ne[0] == PAST * channels && node->ne[2] == 1);
        }
        return node->op == GGML_OP_SET_ROWS && from->nb[1] == sizeof(float) &&
               node->nb[2] == PAST * sizeof(float) && node->src[1]->type == GGML_TYPE_I32 &&
               ggml_is_vector(node->src[1]);
    }

    void join(const ggml_tensor *, Task task) const {
        float rows[PAST][CHANNELS];
        take_apart(rows, at<float>(joined->src[0], task.first, task.sequence), task.count);
        for (int time = 0; time < PAST; ++time) {
            std::copy_n(rows[time], task.count, row(task, time));
        }
        const char * inputs = at(joined->src[1], task.first, task.sequence);
        for (int64_t token = 0; token < tokens; ++token, inputs += joined->src[1]->nb[0]) {
            std::memcpy(row(task, PAST + token), inputs, task.count * sizeof(float));
        }
    }

    void convolve(const ggml_tensor * node, Task task) const {
        float weights[TAPS][CHANNELS];
        take_apart(weights, at<float>(node->src[1], task.first), task.count);
        for (int64_t token = 0; token < tokens; ++token) {
            const float * inputs = row(task, token);
            float * __restrict outputs = at<float>(node, token, task.sequence) + task.first;
            for (int channel = 0; channel < task.count; ++channel) {
                float sum = 0;
                for (int tap = 0; tap < TAPS; ++tap) {
                    sum = std::fma(inputs[tap * channels + channel], weights[tap][channel], sum);
                }
                outputs[channel] = sum;
            }
        }
    }

    void keep_past(const ggml_tensor * node, Task task) const {
        const int64_t time = node->src[0]->view_offs / sizeof(float);
        if (node->op == GGML_OP_CPY) {
            const int64_t stride =
                ggml_is_contiguous(node) ? PAST * channels : node->nb[1] / sizeof(float);
            float * cell = at<float>(node, 0) + task.sequence * stride;
            return interleave(cell + task.first * PAST, row(task, time), task.count);
        }
        for (int window = 0; window < node->src[0]->ne[1]; ++window) {
            const int snapshot = at<int32_t>(node->src[1], 0)[window];
            float * to = at<float>(node, snapshot, task.first, task.sequence);
            interleave(to, row(task, time + window), task.count);
        }
    }

    template <int ROWS>
    static void take_apart(float (&to)[ROWS][CHANNELS], const float * from, int64_t count) {
        for (int64_t channel = 0; channel < count; ++channel) {
            for (int i = 0; i < ROWS; ++i) {
                to[i][channel] = from[channel * ROWS + i];
            }
        }
    }

    void interleave(float * __restrict to, const float * rows, int64_t count) const {
        for (int64_t channel = 0; channel < count; ++channel) {
            for (int time = 0; time < PAST; ++time) {
                to[channel * PAST + time] = rows[time * channels + channel];
            }
        }
    }
};

// The node is a concatenation.
void add_to(Plan & plan, int place) {
    const ggml_tensor *joined = plan[place], *past = joined->src[0], *inputs = joined->src[1];
    if (joined->type != GGML_TYPE_F32 || ggml_get_op_params_i32(joined, 0) != 0 ||
        joined->ne[3] != 1 || past->nb[0] != sizeof(float) ||
        past->nb[1] != past->ne[0] * sizeof(float) || inputs->nb[1] != sizeof(float)) {
        return;
    }
    switch (past->ne[0] + 1) {
        case 3: return Joined<3>(joined).add_to(plan, place);
        case 4: return Joined<4>(joined).add_to(plan, place);
    }
}

}  // namespace convolution
}  // namespace
