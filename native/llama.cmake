# Included at the start of llama.cpp's build.

set(PUNA_NATIVE_DIR ${CMAKE_CURRENT_LIST_DIR})

function(puna_compile_with target source)
    set_property(
        SOURCE ${source} TARGET_DIRECTORY ${target} APPEND PROPERTY COMPILE_OPTIONS ${ARGN}
    )
endfunction()

# The kernels' version is a digest of this folder, so no change of their sums can go unnoticed.
function(puna_digest_sources result)
    file(GLOB sources ${PUNA_NATIVE_DIR}/*.h ${PUNA_NATIVE_DIR}/*.cpp ${PUNA_NATIVE_DIR}/*.cmake)
    set(digest "")
    foreach(source ${sources})
        file(READ ${source} text)
        string(SHA256 digest "${digest}${text}")
    endforeach()
    string(SUBSTRING ${digest} 0 16 digest)
    set(${result} ${digest} PARENT_SCOPE)
endfunction()

# Put our kernels between ggml's dispatcher and its own. No source is patched.
function(puna_add_kernels targets)
    set(cpu ${CMAKE_CURRENT_SOURCE_DIR}/ggml/src/ggml-cpu)
    set(kernels graph.cpp matmul.cpp version.cpp)
    list(TRANSFORM kernels PREPEND ${PUNA_NATIVE_DIR}/)
    foreach(target ${targets})
        target_sources(${target} PRIVATE ${kernels})
        # GCC leaves the short loops of ggml's attention rolled, which makes it take half as long
        # again where ours does not replace it. The arithmetic is the same. Clang unrolls by default.
        target_compile_options(${target} PRIVATE "$<$<CXX_COMPILER_ID:GNU>:-funroll-loops>")
    endforeach()
    # A source's options hold for every target in the folder.
    list(GET targets 0 any)
    puna_compile_with(${any} "${kernels}" -ffp-contract=off)
    # GCC 12 takes the undefined lanes in its own AVX-512 headers for mistakes.
    puna_compile_with(${any} "${kernels}" "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")
    puna_digest_sources(version)
    puna_compile_with(${any} ${PUNA_NATIVE_DIR}/version.cpp -DPUNA_KERNELS_VERSION="${version}")
    puna_compile_with(
        ${any} ${cpu}/ggml-cpu.c
        -Dggml_cpu_extra_compute_forward=puna_matmul
        -Dggml_cpu_extra_work_size=puna_matmul_work_size
    )
    puna_compile_with(${any} ${cpu}/ggml-cpu.cpp -Dggml_graph_compute=puna_graph_compute)
    # Repacking and Intel's AMX would take the weights from our kernels.
    puna_compile_with(
        ${any} ${cpu}/ggml-cpu.cpp
        -Dggml_backend_cpu_repack_buffer_type=puna_repack_buffer_type -U__AMX_INT8__
    )
    # Its F16 tiles fill the registers already, and are slower unrolled.
    puna_compile_with(
        ${any} ${cpu}/llamafile/sgemm.cpp "$<$<CXX_COMPILER_ID:GNU>:-fno-unroll-loops>"
    )
endfunction()

function(puna_change_targets)
    # There is one CPU backend, `ggml-cpu`, or else one for each variant, as `ggml-cpu-haswell`.
    get_directory_property(targets DIRECTORY ggml/src BUILDSYSTEM_TARGETS)
    list(FILTER targets INCLUDE REGEX "^ggml-cpu")
    list(FILTER targets EXCLUDE REGEX "-feats$")
    if(targets)
        puna_add_kernels("${targets}")
    elseif(GGML_CPU)
        message(FATAL_ERROR "llama.cpp has no CPU backend to take Puna's kernels.")
    endif()
    puna_compile_with(
        llama ${CMAKE_CURRENT_SOURCE_DIR}/src/llama-kv-cache.cpp
        -include ${PUNA_NATIVE_DIR}/rows_by_position.h
    )
    puna_compile_with(
        llama ${CMAKE_CURRENT_SOURCE_DIR}/src/llama-model-loader.cpp
        -include ${PUNA_NATIVE_DIR}/tensors_in_place.h
    )
    puna_compile_with(
        llama ${CMAKE_CURRENT_SOURCE_DIR}/src/llama-memory.cpp -include ${PUNA_NATIVE_DIR}/zeroing.h
    )
    target_sources(llama PRIVATE ${PUNA_NATIVE_DIR}/vocabulary.cpp)
endfunction()
cmake_language(DEFER CALL puna_change_targets)
