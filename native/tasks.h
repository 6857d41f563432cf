// Work that threads take as they come free, since tasks and cores may both differ in speed.
#pragma once

#include "ggml-cpu-impl.h"

namespace {

// Every thread must call it. It returns when no task is left to start.
template <class Run>
void share_tasks(const ggml_compute_params * params, int count, Run run) {
    if (count <= params->nth) {
        return params->ith < count ? run(params->ith) : void();
    }
    if (params->ith == 0) {
        ggml_threadpool_chunk_set(params->threadpool, params->nth);
    }
    ggml_barrier(params->threadpool);
    for (int task = params->ith; task < count;
         task = ggml_threadpool_chunk_add(params->threadpool, 1)) {
        run(task);
    }
}

}  // namespace
