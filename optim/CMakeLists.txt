target_sources(czero_objects PRIVATE
    blocks.c
    cpu/kernels.c
    cpu/scalar.c
    loss_scale.c
    schedule.c)

if(CZ_X86)
    target_sources(czero_objects PRIVATE cpu/avx2.c cpu/avx512.c)
    set_source_files_properties(cpu/avx2.c TARGET_DIRECTORY czero_objects
        PROPERTIES COMPILE_OPTIONS "${CZ_AVX2_FLAGS}")
    set_source_files_properties(cpu/avx512.c TARGET_DIRECTORY czero_objects
        PROPERTIES COMPILE_OPTIONS "${CZ_AVX512_FLAGS}")
elseif(CZ_ARM)
    target_sources(czero_objects PRIVATE cpu/neon.c)
endif()
