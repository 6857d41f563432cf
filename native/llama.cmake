# Included at the start of llama.cpp's build.

# The bindings force `common` on and ignore -DLLAMA_BUILD_COMMON=OFF. It is C++ that ctypes cannot
# reach, and 40% of the compile time.
set(LLAMA_BUILD_COMMON OFF)

# GCC leaves the short loops of ggml's attention rolled, which makes it take half as long again
# where ours does not replace it. The arithmetic is the same. Clang unrolls by default.
add_compile_options(
    "$<$<AND:$<OR:$<COMPILE_LANG_AND_ID:C,GNU>,$<COMPILE_LANG_AND_ID:CXX,GNU>>,$<STREQUAL:$<TARGET_PROPERTY:NAME>,ggml-cpu>>:-funroll-loops>"
)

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
function(puna_add_kernels)
    if(NOT TARGET ggml-cpu OR MSVC)
        return()
    endif()
    set(cpu ${CMAKE_CURRENT_SOURCE_DIR}/ggml/src/ggml-cpu)
    foreach(source attention.cpp matmul.cpp version.cpp)
        target_sources(ggml-cpu PRIVATE ${PUNA_NATIVE_DIR}/${source})
        puna_compile_with(ggml-cpu ${PUNA_NATIVE_DIR}/${source} -ffp-contract=off)
    endforeach()
    puna_digest_sources(version)
    puna_compile_with(ggml-cpu ${PUNA_NATIVE_DIR}/version.cpp -DPUNA_KERNELS_VERSION="${version}")
    puna_compile_with(
        ggml-cpu ${cpu}/ggml-cpu.c
        -Dggml_compute_forward_flash_attn_ext=puna_attention
        -Dggml_compute_forward_mul_mat_tiled=puna_matmul
    )
    puna_compile_with(
        llama ${CMAKE_CURRENT_SOURCE_DIR}/src/llama-kv-cache.cpp
        -include ${PUNA_NATIVE_DIR}/rows_by_position.h
    )
    # Intel's AMX would take the weights from our kernels, and it changes its own with the width.
    puna_compile_with(ggml-cpu ${cpu}/ggml-cpu.cpp -U__AMX_INT8__)
    # Its F16 tiles fill the registers already, and are slower unrolled.
    puna_compile_with(
        ggml-cpu ${cpu}/llamafile/sgemm.cpp "$<$<CXX_COMPILER_ID:GNU>:-fno-unroll-loops>"
    )
endfunction()
cmake_language(DEFER CALL puna_add_kernels)
