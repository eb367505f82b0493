if(NOT CZ_CUDA_FOUND)
    return()
endif()
# clang-tidy cannot read nvcc's commands. It gets those below, for the same files.
if(TARGET czero_cuda)
    set_target_properties(czero_cuda PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endif()

find_path(CZ_BOOST_INCLUDE boost/context/fiber.hpp)
find_library(CZ_BOOST_CONTEXT boost_context)
if(NOT CZ_BOOST_INCLUDE OR NOT CZ_BOOST_CONTEXT)
    message(NOTICE "Without Boost.Context (libboost-context-dev) there is no simulated GPU")
    return()
endif()
if(NOT CZ_NCCL_INCLUDE)
    message(NOTICE "Without nccl.h (libnccl-dev) there is no simulated GPU")
    return()
endif()
include_directories(SYSTEM ${CZ_NCCL_INCLUDE})

enable_language(CXX)
find_package(Threads REQUIRED)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
get_directory_property(options COMPILE_OPTIONS)
list(TRANSFORM options REPLACE "^-W.*-prototypes$" "$<$<COMPILE_LANGUAGE:C>:\\0>")
set_directory_properties(PROPERTIES COMPILE_OPTIONS "${options}")

add_library(sim_runtime OBJECT async_copies.cpp base.cpp cublas.cpp cublas_lt.cpp gemm.cpp gpu.cpp
                               kernels.cpp lt_descriptors.cpp memory.cpp runtime.cpp
                               runtime_memory.cpp shared_memory.cpp tensor_cores.cpp)
# Attention spends its time in this file. It checks its own addresses, and needs no sanitizer.
set_source_files_properties(tensor_cores.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all")
target_include_directories(sim_runtime SYSTEM PUBLIC ${CZ_CUDA_INCLUDE_DIRS} ${CZ_BOOST_INCLUDE})
target_link_libraries(sim_runtime PUBLIC ${CZ_BOOST_CONTEXT} Threads::Threads)
target_sources(sim_runtime PRIVATE nccl.cpp room.cpp)
target_compile_definitions(sim_runtime PUBLIC CZ_LIBRARIES_ARE_LINKED)

# Kernels read memory through packs of another type, which nvcc allows for.
set(kernel_options -include ${CMAKE_CURRENT_SOURCE_DIR}/cuda_cpp.h -fno-strict-aliasing
                   -Wno-unknown-pragmas)
set(kernel_scenarios scenarios/counters.cu scenarios/kernels.cu scenarios/ptx.cu)
set_source_files_properties(${CZ_KERNEL_SOURCES} ${kernel_scenarios} PROPERTIES
    LANGUAGE CXX COMPILE_OPTIONS "${kernel_options}")

# The module is never unloaded, since the threads of its GPUs last as long as the process.
add_library(czero_cuda_sim MODULE ${CZ_MODULE_SOURCES} ${CZ_KERNEL_SOURCES})
target_compile_definitions(czero_cuda_sim PRIVATE CZ_VERSION="${PROJECT_VERSION}")
target_link_libraries(czero_cuda_sim PRIVATE sim_runtime OpenMP::OpenMP_C)
target_link_options(czero_cuda_sim PRIVATE LINKER:-z,nodelete LINKER:--no-undefined
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(czero_cuda_sim PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

if(TARGET benchmarks)
    add_dependencies(benchmarks czero_cuda_sim)
endif()

add_executable(test_sim_catches test_catches.cpp ${kernel_scenarios} scenarios/cublas.cpp
                                scenarios/cublas_lt.cpp scenarios/nccl.cpp scenarios/runtime.cpp
                                scenarios/scenarios.cpp)
target_link_libraries(test_sim_catches PRIVATE sim_runtime cz::cmocka)
add_test(NAME sim/catches COMMAND test_sim_catches)
set_tests_properties(sim/catches PROPERTIES TIMEOUT 600)
