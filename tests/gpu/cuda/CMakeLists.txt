foreach(name collectives device optim)
    cz_add_gpu_test(${name} SOURCES fixture.c)
endforeach()
if(CZ_STANDALONE)
    return()
endif()

cz_add_gpu_test(hanging)
cz_add_gpu_test(failures SOURCES fixture.c)
target_compile_definitions(test_cuda_failures PRIVATE
    SIMULATOR="${PROJECT_BINARY_DIR}/tests/libczero_cuda_sim.so")

if(TARGET czero_cuda)
    cz_add_test(no_driver)
    target_compile_definitions(test_cuda_no_driver PRIVATE MODULE="$<TARGET_FILE:czero_cuda>")
endif()
