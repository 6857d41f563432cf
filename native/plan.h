// One run of a graph, in which stages of our kernels stand in the place of some of ggml's nodes.
//
// The graph's memory is already laid out, and a tensor's is reused after its last reader. So a
// stage may touch only its own node's tensors, and those that outlast the graph, such as a cache.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

#include "ggml-impl.h"
#include "tensors.h"

namespace {

// Tasks may differ in length, and cores in speed, so each thread should have a few to take.
constexpr int TASKS_PER_THREAD = 4;
constexpr int SMALLEST_TASK = 8192;  // floats, below which sharing costs more than it saves

bool has_float_rows(const ggml_tensor * tensor) {
    return tensor->type == GGML_TYPE_F32 && tensor->nb[0] == sizeof(float);
}

constexpr int64_t divided_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

bool computes(const ggml_tensor * node) {
    return !ggml_op_is_empty(node->op) && (node->flags & GGML_TENSOR_FLAG_COMPUTE) &&
           !ggml_is_empty(node);
}

// Tasks that threads take as they come free. ggml runs it as a node, so a barrier follows it.
struct Stage {
    const int place, tasks;
    const std::function<void(int task)> run;
    Stage * sequel = nullptr;  // If both have one task, the same thread goes on with no barrier.
    ggml_tensor node = {};
    std::atomic<int> taken = 0;

    Stage(int place, int tasks, std::function<void(int)> run) :
        place(place), tasks(tasks), run(std::move(run)) {
        const ggml_custom_op_params params = { work, GGML_N_TASKS_MAX, this };
        std::memcpy(node.op_params, &params, sizeof(params));
        std::fill_n(node.ne, GGML_MAX_DIMS, 1);
        node.op = GGML_OP_CUSTOM;
        node.flags = GGML_TENSOR_FLAG_COMPUTE;
    }

    static void work(ggml_tensor *, int thread, int threads, void * self) {
        Stage & stage = *static_cast<Stage *>(self);
        for (int task = thread; task < stage.tasks; task = threads + stage.taken++) {
            for (const Stage * each = &stage; each; each = each->sequel) {
                each->run(task);
            }
            if (stage.tasks <= threads) {
                return;
            }
        }
    }
};

// A place is a node's index in the graph.
class Plan {
  public:
    const int threads, size;

    Plan(const ggml_cgraph & graph, int threads) :
        threads(threads), size(graph.n_nodes), graph(graph), is_replaced(size) {}

    ggml_tensor * operator[](int place) const { return graph.nodes[place]; }
    bool is_open(int place) const { return !is_replaced[place] && computes((*this)[place]); }
    void drop(int place) { is_replaced[place] = true; }

    // The stages of one place run in the order in which they were added.
    void add(int place, int tasks, std::function<void(int task)> run) {
        drop(place);
        stages.emplace_back(place, tasks, std::move(run));
    }

    // Calls `run` for each of `count` items of `size` floats, such as rows. Where they are few, a
    // thread has the same items in each stage, and so finds them in its own cache.
    template <class Run>
    void add_each(int place, int64_t count, int64_t size, Run run) {
        const int64_t worthwhile = std::min(count, divided_up(count * size, SMALLEST_TASK));
        const int most = TASKS_PER_THREAD * threads;
        const int tasks = worthwhile > 2 * most ? most : std::min<int64_t>(worthwhile, threads);
        add(place, tasks, [=](int task) {
            for (int64_t i = count * task / tasks, end = count * (task + 1) / tasks; i < end; ++i) {
                run(i);
            }
        });
    }

    // The place of the next node that computes, or `size`.
    int next(int place) const {
        while (++place < size && !computes((*this)[place])) {}
        return place;
    }

    // The nodes that read this one's result, or a view of it. It is empty if something else may
    // read it too: the caller, or a part of the graph that runs on another device.
    std::vector<int> readers(int place) const {
        std::vector<const ggml_tensor *> views = { (*this)[place] };
        std::vector<int> found;
        for (int left = count_uses(place); left > 0;) {
            if (++place == size) {
                return {};
            }
            const ggml_tensor * node = (*this)[place];
            int uses = 0;
            for (const ggml_tensor * view : views) {
                uses += std::count(node->src, node->src + GGML_MAX_SRC, view);
            }
            left -= uses;
            if (uses && ggml_op_is_empty(node->op)) {
                views.push_back(node);
                left += count_uses(place);
            } else if (uses && computes(node)) {
                found.push_back(place);
            }
        }
        return found;
    }

    // The nodes to run. They last as long as the plan does.
    std::vector<ggml_tensor *> list_nodes() {
        std::vector<Stage *> order;
        for (Stage & stage : stages) {
            order.push_back(&stage);
        }
        std::stable_sort(order.begin(), order.end(),
                         [](const Stage * a, const Stage * b) { return a->place < b->place; });
        std::vector<ggml_tensor *> nodes;
        Stage * last = nullptr;
        auto next = order.begin();
        for (int place = 0; place < size; ++place) {
            for (; next != order.end() && (*next)->place == place; last = *next++) {
                if (last && last->tasks == 1 && (*next)->tasks == 1) {
                    last->sequel = *next;
                } else {
                    nodes.push_back(&(*next)->node);
                }
            }
            if (is_open(place)) {
                nodes.push_back(graph.nodes[place]);
                last = nullptr;
            }
        }
        return nodes;
    }

  private:
    const ggml_cgraph & graph;
    std::vector<bool> is_replaced;
    std::deque<Stage> stages;

    int count_uses(int place) const {
        const bool is_output = (*this)[place]->flags & GGML_TENSOR_FLAG_OUTPUT;
        return ggml_node_get_use_count(&graph, place) + is_output;
    }
};

}  // namespace
