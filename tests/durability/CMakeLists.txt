add_library(test_durability_support STATIC disk.c rig.c)
target_link_libraries(test_durability_support PUBLIC test_engine_support)

cz_add_test(faults SOURCES fault.c LIBRARIES test_durability_support)
target_link_options(test_durability_faults PRIVATE
    LINKER:--wrap=calloc,--wrap=reallocarray,--wrap=posix_memalign,--wrap=pthread_create)
cz_add_test(power LIBRARIES test_durability_support)
cz_add_test(bytes LIBRARIES test_durability_support)

if(CZ_TRAINER)
    foreach(name formats trainer)
        cz_add_test(${name} SOURCES ../e2e/results.c)
        add_dependencies(test_durability_${name} zero_train zero_to_fp32 zero_ckpt)
    endforeach()
endif()
