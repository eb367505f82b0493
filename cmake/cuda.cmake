# Finds the CUDA Toolkit, and lists the sources of the CUDA module. Sets CZ_CUDA_FOUND, and with it
# CZ_MODULE_SOURCES (C), CZ_KERNEL_SOURCES (CUDA) and CZ_CUDA_INCLUDE_DIRS.

option(CZ_CUDA "Build the CUDA module if the CUDA Toolkit is found" ON)
if(CZ_CUDA)
    find_package(CUDAToolkit 12 QUIET)
endif()
if(NOT CZ_CUDA OR NOT CUDAToolkit_FOUND)
    message(STATUS "Without the CUDA Toolkit, 12 or later, czero is built for CPUs only")
    return()
endif()
set(CZ_CUDA_FOUND ON)
set(CZ_CUDA_INCLUDE_DIRS ${CUDAToolkit_INCLUDE_DIRS})

# Only the tests use it. The module has its own declarations, and loads NCCL when it runs.
find_path(CZ_NCCL_INCLUDE nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})

set(folders core/comm/nccl core/device/cuda optim/cuda train/ops/cuda tools/cuda)
set(CZ_MODULE_SOURCES core/dtype.c core/error.c core/library.c core/memory.c core/parallel.c
                      core/quantities.c core/text.c core/device/device.c core/device/cpu.c)
list(TRANSFORM CZ_MODULE_SOURCES PREPEND ${CZ_ROOT}/)
foreach(folder ${folders})
    file(GLOB_RECURSE host_files CONFIGURE_DEPENDS ${CZ_ROOT}/${folder}/*.c)
    file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS ${CZ_ROOT}/${folder}/*.cu)
    list(APPEND CZ_MODULE_SOURCES ${host_files})
    list(APPEND CZ_KERNEL_SOURCES ${kernel_files})
endforeach()
