# Also built here, so that the warnings and the linters cover it.
add_executable(fit_curve ${PROJECT_SOURCE_DIR}/examples/fit_curve.c)
target_link_libraries(fit_curve PRIVATE czero_mpi m)

# A program without the sanitizers cannot load a library that has them.
if(NOT CZ_SANITIZE)
    add_test(NAME install/example
             COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/test_install.sh ${PROJECT_BINARY_DIR}
                     ${CZ_TEST_MPIRUN})
    set_tests_properties(install/example PROPERTIES TIMEOUT 600 RESOURCE_LOCK mpirun)
endif()

if(CZ_NCCL_INCLUDE)
    enable_language(CXX)
    add_library(nccl_abi OBJECT nccl_abi.cpp)
    set_target_properties(nccl_abi PROPERTIES CXX_STANDARD 17 COMPILE_OPTIONS "")
    target_include_directories(nccl_abi SYSTEM PRIVATE ${CZ_NCCL_INCLUDE} ${CZ_CUDA_INCLUDE_DIRS})
endif()

if(CZ_NCCL_INCLUDE AND TARGET czero_cuda)
    set(fakes ${CMAKE_CURRENT_BINARY_DIR}/fakes)
    add_library(fake_driver SHARED fake_driver.c)
    add_library(fake_nccl SHARED fake_nccl.c)
    set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
    set_target_properties(fake_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
    set_target_properties(fake_driver fake_nccl PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${fakes})

    cz_add_test(libraries SOURCES ${CZ_ROOT}/core/comm/nccl/api.c
                                  ${CZ_ROOT}/core/device/cuda/libraries.c
                                  ${CZ_ROOT}/train/ops/cuda/linear/cublas_table.c)
    target_compile_definitions(test_install_libraries PRIVATE
        FAKES="${fakes}" TOOLKIT="${CUDAToolkit_LIBRARY_DIR}")
    add_dependencies(test_install_libraries fake_driver fake_nccl)
    foreach(target fake_nccl test_install_libraries)
        target_include_directories(${target} SYSTEM PRIVATE ${CZ_CUDA_INCLUDE_DIRS})
    endforeach()
endif()
