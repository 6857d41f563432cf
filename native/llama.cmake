# Included at the start of llama.cpp's build.

# The bindings force `common` on and ignore -DLLAMA_BUILD_COMMON=OFF. It is C++ that ctypes cannot
# reach, and 40% of the compile time.
set(LLAMA_BUILD_COMMON OFF)

# GCC leaves the short loops of ggml's attention rolled, which makes it take half as long again
# where ours does not replace it. The arithmetic is the same. Clang unrolls by default.
add_compile_options(
    "$<$<AND:$<OR:$<COMPILE_LANG_AND_ID:C,GNU>,$<COMPILE_LANG_AND_ID:CXX,GNU>>,$<STREQUAL:$<TARGET_PROPERTY:NAME>,ggml-cpu>>:-funroll-loops>"
)

# Put our kernels between ggml's dispatcher and its own. No source is patched.
set(PUNA_NATIVE_DIR ${CMAKE_CURRENT_LIST_DIR})
function(puna_add_kernel source renaming)
    target_sources(ggml-cpu PRIVATE ${PUNA_NATIVE_DIR}/${source})
    set_property(
        SOURCE ${CMAKE_CURRENT_SOURCE_DIR}/ggml/src/ggml-cpu/ggml-cpu.c TARGET_DIRECTORY ggml-cpu
        APPEND PROPERTY COMPILE_DEFINITIONS ${renaming}
    )
endfunction()
function(puna_add_kernels)
    if(TARGET ggml-cpu)
        puna_add_kernel(attention.cpp ggml_compute_forward_flash_attn_ext=puna_attention)
        if(GGML_LLAMAFILE)
            puna_add_kernel(matmul.cpp llamafile_sgemm=puna_matmul)
            # Its F16 tiles fill the registers already, and are slower unrolled.
            set_property(
                SOURCE ${CMAKE_CURRENT_SOURCE_DIR}/ggml/src/ggml-cpu/llamafile/sgemm.cpp
                TARGET_DIRECTORY ggml-cpu
                APPEND PROPERTY COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fno-unroll-loops>"
            )
        endif()
    endif()
endfunction()
cmake_language(DEFER CALL puna_add_kernels)
