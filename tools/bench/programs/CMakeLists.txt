# The programs that the Python drivers in tools/bench and tests/gpu.sh time. They are not installed.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)

add_executable(bench_adamw adamw.c traffic.c)
target_link_libraries(bench_adamw PRIVATE czero_static)

add_executable(bench_gpu_kernels gpu_kernels.c)
target_link_libraries(bench_gpu_kernels PRIVATE czero_static)

add_executable(bench_save save.c)
target_link_libraries(bench_save PRIVATE czero_static)

if(CZ_TRAINER)
    add_executable(bench_gradients gradients.c)
    target_link_libraries(bench_gradients PRIVATE czero_static czero_mpi_static)
    foreach(name matmuls tokens)
        add_executable(bench_${name} ${name}.c)
        target_link_libraries(bench_${name} PRIVATE czero_train)
    endforeach()
    add_executable(bench_host_bytes host_bytes.c)
    target_link_libraries(bench_host_bytes PRIVATE czero_cli czero_train)
    target_link_options(bench_host_bytes PRIVATE LINKER:--wrap=cz_optim_cpu_kernels)
    add_custom_target(benchmarks
        DEPENDS bench_adamw bench_gradients bench_host_bytes bench_matmuls bench_save bench_tokens)
endif()

# The library with which race.py records each kernel's time. CUPTI is an optional part of CUDA.
if(TARGET czero_cuda AND TARGET CUDA::cupti)
    enable_language(CXX)
    get_directory_property(options COMPILE_OPTIONS)
    list(TRANSFORM options REPLACE "^-W.*-prototypes$" "$<$<COMPILE_LANGUAGE:C>:\\0>")
    set_directory_properties(PROPERTIES COMPILE_OPTIONS "${options}")
    add_library(kernel_times MODULE kernel_times.cpp)
    set_target_properties(kernel_times PROPERTIES
        CXX_STANDARD 17 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
    target_link_libraries(kernel_times PRIVATE CUDA::cupti Threads::Threads)
endif()
