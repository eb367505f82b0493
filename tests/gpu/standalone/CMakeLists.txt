# The CUDA module and the tests under tests/gpu, from nothing but a compiler and the CUDA Toolkit.
# tests/gpu.sh builds and runs it.
cmake_minimum_required(VERSION 3.20)
get_filename_component(root ${CMAKE_CURRENT_SOURCE_DIR}/../../.. ABSOLUTE)
file(STRINGS ${root}/CMakeLists.txt version REGEX "^project")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(czero_gpu_tests VERSION ${version} LANGUAGES C)
set(PROJECT_SOURCE_DIR ${root}) # The files that are shared with the full build go by it.

include(GNUInstallDirs)
include(${root}/cmake/compiler.cmake)
find_package(OpenMP REQUIRED COMPONENTS C)
include(${root}/cmake/cuda.cmake)
add_subdirectory(${root}/tools/cuda module)
if(NOT TARGET czero_cuda)
    message(FATAL_ERROR "The GPU tests need a working CUDA Toolkit, 12 or later; put its nvcc on "
                        "PATH, or set CUDAToolkit_ROOT")
endif()
find_package(Threads REQUIRED)

# The engine, less MPI, the disk and what reads configs and checkpoints.
file(GLOB sources CONFIGURE_DEPENDS ${root}/core/*.c ${root}/core/comm/*.c ${root}/core/device/*.c
     ${root}/zero/config/settings.c ${root}/zero/plan/*.c ${root}/zero/engine/*.c
     ${root}/zero/step/*.c ${root}/zero/offload/*.c ${root}/zero/state/*.c)
list(FILTER sources EXCLUDE REGEX "/(crc|disk|disk_[a-z]+|json|mpi|save|save_[a-z]+)\\.c$")
add_library(czero_objects OBJECT ${sources} ${root}/ckpt/table/table.c)
add_subdirectory(${root}/optim optim)
target_compile_definitions(czero_objects PRIVATE CZ_VERSION="${PROJECT_VERSION}"
                           CZ_INSTALL_LIBDIR="${CMAKE_INSTALL_LIBDIR}")
target_link_libraries(czero_objects PUBLIC OpenMP::OpenMP_C Threads::Threads m ${CMAKE_DL_LIBS})
add_library(czero_static STATIC)
target_link_libraries(czero_static PUBLIC czero_objects)

add_executable(bench_gpu_kernels ${root}/tools/bench/programs/gpu_kernels.c)
target_link_libraries(bench_gpu_kernels PRIVATE czero_static)

add_library(test_support STATIC cmocka.c ${root}/tests/support/ranks.c
                                ${root}/tests/support/support.c ${root}/tests/support/tables.c)
target_include_directories(test_support BEFORE PUBLIC .)
target_link_libraries(test_support PUBLIC czero_static)

# tests/gpu.sh goes by this list of programs, since a kit's machine may have no ctest.
set(test_list ${PROJECT_BINARY_DIR}/tests.txt)
file(WRITE ${test_list} "")

function(cz_add_gpu_test name)
    cmake_parse_arguments(TEST "" "" "SOURCES;LIBRARIES" ${ARGN})
    get_filename_component(folder ${CMAKE_CURRENT_SOURCE_DIR} NAME)
    add_executable(test_${folder}_${name} test_${name}.c ${TEST_SOURCES})
    target_link_libraries(test_${folder}_${name} PRIVATE ${TEST_LIBRARIES} test_support)
    add_test(NAME ${folder}/${name} COMMAND test_${folder}_${name})
    set_tests_properties(${folder}/${name} PROPERTIES TIMEOUT 600)
    file(APPEND ${test_list} "test_${folder}_${name}\n")
endfunction()

enable_testing()
set(CZ_STANDALONE ON) # Leaves out the tests that only the simulator can run.
foreach(folder cuda cuda_ops cuda_engine)
    add_subdirectory(${root}/tests/gpu/${folder} ${folder})
endforeach()
