// Tasks that lie one after another in memory, for threads on cores that may differ in speed.
//
// Each thread has an equal share, which it reads as one stream. One that runs out steals the
// second half of what another has left.
#pragma once

#include <atomic>
#include <new>

#include "lanes.h"

namespace {

class Tasks {
    struct alignas(8) Range {
        int first, end;
    };

    struct alignas(CACHE_LINE) Share {
        std::atomic<Range> left;
    };

    Share * const shares;
    const int threads;

  public:
    static size_t bytes(int threads) { return threads * sizeof(Share); }

    // All threads must see `memory`.
    Tasks(void * memory, int threads) : shares(static_cast<Share *>(memory)), threads(threads) {}

    // One thread does this, before a barrier.
    void deal(int64_t count) const {
        const auto start = [&](int thread) { return int(count * thread / threads); };
        for (int thread = 0; thread < threads; ++thread) {
            new (shares + thread) Share{ Range{ start(thread), start(thread + 1) } };
        }
    }

    // `run` also gets the task that should come next, or else the same one, to fetch its data.
    template <class Run>
    void take(int thread, Run run) const {
        std::atomic<Range> & own = shares[thread].left;
        do {
            for (Range left = own; left.first < left.end;) {
                if (own.compare_exchange_weak(left, { left.first + 1, left.end })) {
                    run(left.first, left.first + (left.first + 1 < left.end));
                    left = own;
                }
            }
        } while (steal(thread));
    }

  private:
    bool steal(int thief) const {
        for (int i = 1; i < threads; ++i) {
            std::atomic<Range> & other = shares[(thief + i) % threads].left;
            for (Range left = other; left.first < left.end;) {
                const int middle = left.first + (left.end - left.first) / 2;
                if (other.compare_exchange_weak(left, { left.first, middle })) {
                    shares[thief].left = Range{ middle, left.end };
                    return true;
                }
            }
        }
        return false;
    }
};

}  // namespace
