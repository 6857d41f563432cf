// Lets llama.cpp load tensors from a file whose own header it cannot use. Included at the top of
// llama-model-loader.cpp.
//
// A translation from Ollama's layout is a split GGUF whose second part is Ollama's file, unchanged.
// The first part carries the header that the second is read with, as `convert/translate_main.py`
// describes. llama.cpp opens the data apart from the header, so all else is as for any split GGUF.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <set>
#include <stdexcept>
#include <string_view>
#include <tuple>

// The loader gets one more method, which takes over the definition of its `init_mappings`.
#define init_mappings(...) \
    init_mappings(__VA_ARGS__); \
    void puna_map_files(__VA_ARGS__)
#include "gguf.h"
static size_t puna_tensor_offset(const gguf_context * header, int64_t index);
#define gguf_get_tensor_offset puna_tensor_offset
#include "llama-model-loader.h"
#undef gguf_get_tensor_offset
#undef init_mappings

static const char * const PUNA_SECOND_HEADER = "puna.in_place.v1.header";
static const char * const PUNA_OFFSETS = "puna.in_place.v1.offsets";
static const char * const PUNA_TABLE = "puna.in_place.v1.table";
static const char * const PUNA_TABLE_OFFSET = "puna.in_place.v1.table_offset";

// Returns the bytes of an array, or none if there is no such array.
static std::string_view puna_bytes(const gguf_context * header, const char * key) {
    const int64_t id = header ? gguf_find_key(header, key) : -1;
    if (id < 0 || gguf_get_kv_type(header, id) != GGUF_TYPE_ARRAY ||
        gguf_get_arr_type(header, id) != GGUF_TYPE_UINT8) {
        return {};
    }
    return {static_cast<const char *>(gguf_get_arr_data(header, id)), gguf_get_arr_n(header, id)};
}

static uint64_t puna_number(std::string_view numbers, size_t index) {
    uint64_t number;
    if (index >= numbers.size() / sizeof number) {
        throw std::runtime_error("the translation is damaged");
    }
    std::memcpy(&number, numbers.data() + index * sizeof number, sizeof number);
    return number;
}

// ggml accepts only offsets without gaps, so the true ones are in a key. llama.cpp adds the data's
// offset to the result, and the unsigned sum is right even if this difference wraps.
static size_t puna_tensor_offset(const gguf_context * header, int64_t index) {
    const std::string_view offsets = puna_bytes(header, PUNA_OFFSETS);
    return offsets.empty() ? gguf_get_tensor_offset(header, index)
                           : puna_number(offsets, index) - gguf_get_data_offset(header);
}

// Another file may have taken the source's name since, and the offsets would make nonsense of it.
static void puna_check_source(const char * path, const gguf_context * header) {
    const std::string_view table = puna_bytes(header, PUNA_TABLE);
    const size_t start = puna_number(puna_bytes(header, PUNA_TABLE_OFFSET), 0);
    llama_file file(path, "rb");
    std::string found(table.size(), '\0');
    if (start + table.size() <= file.size()) {
        file.seek(start, SEEK_SET);
        file.read_raw(found.data(), found.size());
    }
    if (found != table) {
        throw std::runtime_error("its file was replaced after it was translated; try again");
    }
}

// `first` is the header of the first part, or null while that one is being read.
static gguf_context * puna_read_header(const char * path, gguf_init_params params,
                                       gguf_context * first) {
    const std::string_view bytes = puna_bytes(first, PUNA_SECOND_HEADER);
    if (bytes.empty()) {
        return gguf_init_from_file(path, params);
    }
    gguf_context_ptr header(gguf_init_from_buffer(bytes.data(), bytes.size(), {true, nullptr}));
    puna_check_source(path, header.get());
    header.reset(gguf_init_from_buffer(bytes.data(), bytes.size(), params));
    // Only a mark is left, since llama.cpp would spell out the whole array for its log.
    gguf_set_val_bool(first, PUNA_SECOND_HEADER, true);
    return header.release();
}

static void puna_prefetch(const llama_mmap & mapping, size_t offset, size_t size) {
    const size_t before = offset % sysconf(_SC_PAGESIZE);
    char * start = static_cast<char *>(mapping.addr()) + offset - before;
#ifdef __linux__
    constexpr int populate_read = 22;  // Linux 5.14 has it, and the wheel's headers are older.
    if (madvise(start, before + size, populate_read) == 0) {
        return;
    }
#endif
    posix_madvise(start, before + size, POSIX_MADV_WILLNEED);
}

// llama.cpp would read all of the source ahead, with its towers and the tensors that were rewritten.
void llama_model_loader::init_mappings(bool prefetch, llama_mlocks * locks) {
    // The mark is removed so that a quantised copy does not inherit it.
    const bool is_translation = gguf_remove_key(metadata, PUNA_SECOND_HEADER) >= 0;
    puna_map_files(prefetch && !is_translation, locks);
    if (!(is_translation && prefetch && use_mmap)) {
        return;
    }
    std::set<std::tuple<uint16_t, size_t, size_t>> places;  // A disk is quickest when read in order.
    for (const auto & [name, weight] : weights_map) {
        if (!lazy.has(weight.tensor)) {
            places.emplace(weight.idx, weight.offs, ggml_nbytes(weight.tensor));
        }
    }
    for (const auto & [file, offset, size] : places) {
        puna_prefetch(*mappings.at(file), offset, size);
    }
}

#define init_mappings puna_map_files
// Every call is in the loader's constructor, with `metadata` in its scope.
#define gguf_init_from_file(path, params) puna_read_header(path, params, metadata)
