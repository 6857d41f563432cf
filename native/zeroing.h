// Zeroes a new KV cache in RAM on several cores. Included at the top of llama-memory.cpp.
//
// The first write to each page is a fault, and on one core these can be most of a load.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <thread>
#include <vector>

#include "ggml-backend.h"

static void puna_fill(char * start, size_t size, uint8_t value) {
#ifdef __linux__
    // One call is cheaper than the faults that it saves. An older kernel refuses it, at no harm.
    constexpr int POPULATE_WRITE = 23;  // The headers that a wheel is built with lack its name.
    const size_t offset = reinterpret_cast<uintptr_t>(start) % getpagesize();
    madvise(start - offset, size + offset, POPULATE_WRITE);
#endif
    std::memset(start, value, size);
}

static void puna_clear_buffer(ggml_backend_buffer_t buffer, uint8_t value) {
    constexpr size_t SMALLEST_PART = 16 << 20, MOST_PARTS = 8;
    const size_t size = ggml_backend_buffer_get_size(buffer);
    const size_t cores = std::thread::hardware_concurrency();
    const size_t parts = std::min({ size / SMALLEST_PART, cores, MOST_PARTS });
    if (!parts || ggml_backend_buffer_get_type(buffer) != ggml_backend_cpu_buffer_type()) {
        return ggml_backend_buffer_clear(buffer, value);
    }
    char * base = static_cast<char *>(ggml_backend_buffer_get_base(buffer));
    const auto fill = [=](size_t part) {
        const size_t start = size * part / parts, end = size * (part + 1) / parts;
        puna_fill(base + start, end - start, value);
    };
    std::vector<std::future<void>> others;
    for (size_t part = 1; part < parts; ++part) {
        others.push_back(std::async(fill, part));
    }
    fill(0);
    for (std::future<void> & other : others) {
        other.get();
    }
}

#define ggml_backend_buffer_clear puna_clear_buffer
