target_sources(czero_train PRIVATE
    cpu/attention.c
    cpu/context.c
    cpu/embedding.c
    cpu/example_loss.c
    cpu/gate.c
    cpu/gemm.c
    cpu/head.c
    cpu/head_norm.c
    cpu/linear.c
    cpu/matmul.c
    cpu/norm.c
    cpu/ops.c
    cpu/pool.c
    cpu/rotary.c
    cuda/workspace.c)
target_link_libraries(czero_train PRIVATE cz::dnnl)

# Compiles the vector kernels into the struct `name`, with the flags that follow. As with oneDNN's
# matmuls, their bits may differ between instruction sets, so they may fuse multiply-adds.
function(cz_add_vector_kernels name)
    add_library(${name} OBJECT cpu/vector.c)
    target_compile_definitions(${name} PRIVATE CZ_VECTOR_KERNELS=${name})
    target_compile_options(${name} PRIVATE
        -fopenmp-simd -ffp-contract=fast -fno-trapping-math ${ARGN})
    target_sources(czero_train PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

cz_add_vector_kernels(cz_vector_baseline)
if(CZ_X86)
    cz_add_vector_kernels(cz_vector_avx2 ${CZ_AVX2_FLAGS})
    cz_add_vector_kernels(cz_vector_avx512 ${CZ_AVX512_FLAGS} -mprefer-vector-width=512)
    add_library(cz_matmul_avx512 OBJECT cpu/matmul_avx512.c)
    target_compile_options(cz_matmul_avx512 PRIVATE ${CZ_AVX512_FLAGS} -mavx512bf16)
    target_sources(czero_train PRIVATE $<TARGET_OBJECTS:cz_matmul_avx512>)
endif()
