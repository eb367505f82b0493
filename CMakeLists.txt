cmake_minimum_required(VERSION 3.20)
project(czero VERSION 0.1.0 DESCRIPTION "ZeRO in C" LANGUAGES C)
if(SKBUILD AND NOT SKBUILD_PROJECT_VERSION STREQUAL PROJECT_VERSION)
    message(FATAL_ERROR "pyproject.toml and CMakeLists.txt give different versions")
endif()

set(CZ_TRAINER AUTO CACHE STRING
    "Build zero_train: ON, OFF, or AUTO if the libraries that it needs are found")
option(CZ_TESTS "Build the tests if cmocka is found" ON)
option(CZ_WERROR "Treat warnings as errors" OFF)
option(CZ_PORTABLE "Refer to no folder of this machine: for tools/scripts/wheel.sh" OFF)
option(CZ_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(CZ_FUZZ "Build the fuzz targets with Clang's libFuzzer, and the sanitizers" OFF)

include(GNUInstallDirs)
include(cmake/compiler.cmake)
include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
if(CZ_PORTABLE)
    include(cmake/portable.cmake)
endif()

# The layers add their sources to this target, from which both forms of the library are linked.
add_library(czero_objects OBJECT)
target_compile_definitions(czero_objects PRIVATE CZ_VERSION="${PROJECT_VERSION}"
                           CZ_INSTALL_LIBDIR="${CMAKE_INSTALL_LIBDIR}")
target_link_libraries(czero_objects PRIVATE ${CZ_LIBRARY_DEPENDENCIES})
add_subdirectory(core)
add_subdirectory(optim)
add_subdirectory(ckpt)
add_subdirectory(zero)
include(cmake/libraries.cmake)

if(CZ_TRAINER)
    add_subdirectory(train)
endif()
add_subdirectory(tools)
include(cmake/package.cmake)

# The shared libraries and the programs, without the tests and benchmarks.
add_custom_target(programs)
foreach(target czero czero_mpi czero_cuda zero_train zero_plan zero_to_fp32 zero_ckpt)
    if(TARGET ${target})
        add_dependencies(programs ${target})
    endif()
endforeach()

if(CZ_TESTS)
    enable_testing()
    add_subdirectory(tests)
endif()
