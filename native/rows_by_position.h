// Makes llama.cpp list a sequence's cells by position. Included at the top of llama-kv-cache.cpp.
//
// Attention adds up the rows of the KV cache in the order of that list. llama.cpp's own order is
// that of the cells, which depends on what else has been in the cache.
#pragma once

#include <algorithm>
#include <tuple>

#include "llama-kv-cells.h"

// Each list has `length` places, of which the unused ones are last and negative.
static void puna_sort_rows(const llama_kv_cells & cells, int32_t * lists, int64_t count,
                           int64_t length) {
    // With M-RoPE, the cells of an image share a position, and differ in their row and column.
    const auto place = [&](int32_t cell) {
        return std::tuple(cells.pos_get(cell), cells.ext_get(cell).y, cells.ext_get(cell).x);
    };
    const auto is_earlier = [&](int32_t a, int32_t b) { return place(a) < place(b); };
    for (int32_t * list = lists; list < lists + count * length; list += length) {
        int32_t * end = std::partition_point(list, list + length, [](int32_t i) { return i >= 0; });
        if (!std::is_sorted(list, end, is_earlier)) {
            std::stable_sort(list, end, is_earlier);  // A merge sort is quick on long sorted runs.
        }
    }
}

// The one call is a statement, `cells.get_seq_cells(...)`, with `n_slices` in its scope.
#define get_seq_cells(slices, lists, length) \
    get_seq_cells(slices, lists, length), puna_sort_rows(cells, lists, n_slices, length)
