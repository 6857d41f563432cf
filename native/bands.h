// Products of float matrices, of which one lies across the lanes of a few vectors.
#pragma once

#include "lanes.h"

namespace {

constexpr int VECTORS = 2;
constexpr int BAND = VECTORS * BROAD_LANES;
constexpr int DEPTH = BROAD_LANES / 2;  // bands of sums that are in registers together

union Band {
    Broad vectors[VECTORS];
    float lanes[BAND];
};

// to[i] = to[i] * fade + the sum over j of factors[i * i_step + j * j_step] * bands[j].
// Without a fade, `to` is only written. DEPTH must divide i_count.
inline void multiply(Band * to, int i_count, const Band * fade, const float * factors, int i_step,
                     int j_step, const Band * bands, int j_count) {
    for (const Band * end = to + i_count; to < end; to += DEPTH, factors += DEPTH * i_step) {
        Broad sums[DEPTH][VECTORS];
        for (int i = 0; i < DEPTH; ++i) {
            for (int v = 0; v < VECTORS; ++v) {
                sums[i][v] = fade ? to[i].vectors[v] * fade->vectors[v] : Broad{};
            }
        }
#pragma GCC unroll 2
        for (int j = 0; j < j_count; ++j) {
            for (int i = 0; i < DEPTH; ++i) {
                for (int v = 0; v < VECTORS; ++v) {
                    sums[i][v] += bands[j].vectors[v] * factors[i * i_step + j * j_step];
                }
            }
        }
        for (int i = 0; i < DEPTH; ++i) {
            for (int v = 0; v < VECTORS; ++v) {
                to[i].vectors[v] = sums[i][v];
            }
        }
    }
}

}  // namespace
