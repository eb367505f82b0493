# libczero_cuda.so. The CUDA runtime does not start under AddressSanitizer.
if(NOT CZ_CUDA_FOUND OR CZ_SANITIZE)
    return()
endif()

# nvcc refuses host compilers that are newer than it knows. That must not stop the CPU's build.
if(NOT CMAKE_CUDA_COMPILER_WORKS AND NOT CZ_NVCC_WORKS)
    set(probe ${CMAKE_CURRENT_BINARY_DIR}/probe.cu)
    file(WRITE ${probe} "__global__ void probe() {}\n")
    separate_arguments(flags UNIX_COMMAND "${CMAKE_CUDA_FLAGS} $ENV{CUDAFLAGS}")
    if(CMAKE_CUDA_HOST_COMPILER)
        list(APPEND flags -ccbin ${CMAKE_CUDA_HOST_COMPILER})
    elseif(DEFINED ENV{CUDAHOSTCXX})
        list(APPEND flags -ccbin $ENV{CUDAHOSTCXX})
    endif()
    set(nvcc ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} ${CUDAToolkit_NVCC_EXECUTABLE})
    list(GET nvcc 0 nvcc)
    execute_process(COMMAND ${nvcc} ${flags} -c ${probe} -o ${probe}.o
                    RESULT_VARIABLE failure OUTPUT_VARIABLE output ERROR_VARIABLE output)
    if(failure)
        message(WARNING "${nvcc} does not work, so czero is built for CPUs only. To choose its "
                        "host compiler, set CMAKE_CUDA_HOST_COMPILER. It ended with: ${failure}\n"
                        "${output}")
        return()
    endif()
    set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "The CUDA compiler")
    set(CZ_NVCC_WORKS ON CACHE INTERNAL "")
endif()

# Machine code for Turing, Ampere (which Ada runs too) and Hopper, and PTX for what comes later.
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90 CACHE STRING "The GPUs to compile for")
endif()
enable_language(CUDA)

# The project's flags are the C compiler's, which nvcc does not take.
get_directory_property(c_flags COMPILE_OPTIONS)
set_property(DIRECTORY PROPERTY COMPILE_OPTIONS "$<$<COMPILE_LANGUAGE:C>:${c_flags}>")

add_library(czero_cuda MODULE ${CZ_MODULE_SOURCES} ${CZ_KERNEL_SOURCES})
set_target_properties(czero_cuda PROPERTIES
    CUDA_STANDARD 17
    CUDA_VISIBILITY_PRESET hidden
    LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# The module loads cuBLAS and NCCL itself. The Toolkit is often where the loader does not look.
if(NOT CZ_PORTABLE)
    set_target_properties(czero_cuda PROPERTIES
        BUILD_WITH_INSTALL_RPATH ON
        INSTALL_RPATH ${CUDAToolkit_LIBRARY_DIR}
        INSTALL_RPATH_USE_LINK_PATH ON)
endif()
target_include_directories(czero_cuda SYSTEM PRIVATE ${CZ_CUDA_INCLUDE_DIRS})
target_compile_definitions(czero_cuda PRIVATE CZ_VERSION="${PROJECT_VERSION}")
target_link_libraries(czero_cuda PRIVATE OpenMP::OpenMP_C m pthread ${CMAKE_DL_LIBS})
target_link_options(czero_cuda PRIVATE
    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--no-undefined)

set(nvcc_flags -Xptxas=-warn-spills)
if(CZ_WERROR)
    list(APPEND nvcc_flags -Xptxas=-Werror -Werror=all-warnings)
endif()
target_compile_options(czero_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
set_source_files_properties(${CZ_ROOT}/optim/cuda/batch.cu PROPERTIES COMPILE_OPTIONS -fmad=false)

install(TARGETS czero_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT cuda)
