// Work that threads take as they come free, since tasks and cores may both differ in speed.
#pragma once

#include <algorithm>

#include "ggml-cpu-impl.h"

namespace {

// The barrier before `take_tasks`.
inline void start_tasks(const ggml_compute_params * params) {
    if (params->ith == 0) {
        ggml_threadpool_chunk_set(params->threadpool, 0);
    }
    ggml_barrier(params->threadpool);
}

// For many small tasks. `run` also gets this thread's next task, so that it can fetch that one's
// data. A thread takes several in a row, and fewer towards the end, so that all finish together.
template <class Run>
void take_tasks(const ggml_compute_params * params, int count, Run run) {
    constexpr int LONGEST = 16;
    int end = 0;
    const auto take = [&] {
        const int length = std::clamp((count - end) / (4 * params->nth), 1, LONGEST);
        const int first = ggml_threadpool_chunk_add(params->threadpool, length);
        end = first + length;
        return first;
    };
    // With only a few tasks, one that is taken early would be missed by an idle thread.
    const bool looks_ahead = count >= 4 * params->nth;
    for (int task = take(); task < count;) {
        const int next = task + 1 < end ? task + 1 : looks_ahead ? take() : count;
        run(task, next < count ? next : task);
        task = looks_ahead ? next : take();
    }
}

}  // namespace
