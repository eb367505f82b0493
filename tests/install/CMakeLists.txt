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
