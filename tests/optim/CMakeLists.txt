cz_add_test(adamw)
cz_add_test(blocks)
cz_add_test(loss_scale)
cz_add_test(schedule)
cz_add_test(sum_squares)

# compare_kernels runs natively, and emulated for the instruction sets that this CPU may lack.
function(add_comparison name)
    add_test(NAME optim/compare_${name} COMMAND ${ARGN})
    set_tests_properties(optim/compare_${name} PROPERTIES
        TIMEOUT 600 ENVIRONMENT OMP_WAIT_POLICY=passive)
endfunction()

add_executable(compare_kernels compare_kernels.c)
target_link_libraries(compare_kernels PRIVATE czero_static)
add_comparison(native compare_kernels)

find_path(CZ_SIMDE_INCLUDE simde/x86/avx512.h)
if(CZ_X86 AND CZ_SIMDE_INCLUDE)
    # The program's own cz_avx512_loops keeps the linker from taking the library's.
    add_executable(compare_kernels_avx512 compare_kernels.c
        ${PROJECT_SOURCE_DIR}/optim/cpu/avx512.c)
    target_include_directories(compare_kernels_avx512 BEFORE PRIVATE emulated)
    target_include_directories(compare_kernels_avx512 SYSTEM PRIVATE ${CZ_SIMDE_INCLUDE})
    target_compile_options(compare_kernels_avx512 PRIVATE ${CZ_AVX2_FLAGS} -Wno-psabi)
    target_link_libraries(compare_kernels_avx512 PRIVATE czero_static)
    set_target_properties(compare_kernels_avx512 PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
    add_comparison(emulated_avx512 compare_kernels_avx512 avx512)
    set_tests_properties(optim/compare_emulated_avx512 PROPERTIES SKIP_RETURN_CODE 77)
elseif(CZ_X86)
    message(STATUS "SIMDe is missing, so AVX-512 is tested only on a CPU that has it")
endif()

find_program(CZ_AARCH64_CC aarch64-linux-gnu-gcc)
find_program(CZ_AARCH64_QEMU NAMES qemu-aarch64 qemu-aarch64-static)
if(CZ_AARCH64_CC)
    execute_process(COMMAND ${CZ_AARCH64_CC} -print-file-name=libc.a OUTPUT_VARIABLE aarch64_libc)
endif()
if(CZ_X86 AND CZ_AARCH64_QEMU AND IS_ABSOLUTE "${aarch64_libc}")
    set(sources
        core/dtype.c core/error.c core/memory.c core/parallel.c core/quantities.c core/system.c
        core/text.c optim/blocks.c optim/cpu/kernels.c optim/cpu/neon.c optim/cpu/scalar.c
        tests/optim/compare_kernels.c)
    get_directory_property(options COMPILE_OPTIONS)
    list(FILTER options EXCLUDE REGEX sanitize)
    set(program ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/compare_kernels_neon)
    # Linked statically, so that qemu needs no Arm libraries.
    add_test(NAME optim/cross_compile_neon
        COMMAND ${CZ_AARCH64_CC} -std=c11 -O3 ${options} -D_GNU_SOURCE
                "-DCZ_VERSION=\"${PROJECT_VERSION}\"" -I. -Iinclude ${sources} -fopenmp -static -lm
                -o ${program}
        WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    add_comparison(emulated_neon
        sh -c [[here=$("$0" scalar) && arm=$("$1" "$2" neon) && test "$here" = "$arm"]]
        $<TARGET_FILE:compare_kernels> ${CZ_AARCH64_QEMU} ${program})
    set_tests_properties(optim/cross_compile_neon PROPERTIES FIXTURES_SETUP neon)
    set_tests_properties(optim/compare_emulated_neon PROPERTIES FIXTURES_REQUIRED neon)
elseif(CZ_X86)
    message(STATUS "NEON is not tested: that needs gcc-aarch64-linux-gnu, libc6-dev-arm64-cross "
                   "and qemu-user")
endif()
