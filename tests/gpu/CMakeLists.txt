if(NOT TARGET czero_cuda_sim)
    return()
endif()

# cz_add_test() for a test that opens a GPU. In the suite it gets a simulated one.
function(cz_add_gpu_test name)
    cz_add_test(${name} ${ARGN})
    get_filename_component(folder ${CMAKE_CURRENT_SOURCE_DIR} NAME)
    set_property(TEST gpu/${folder}/${name} APPEND PROPERTY
        ENVIRONMENT CZ_CUDA_MODULE=${PROJECT_BINARY_DIR}/tests/libczero_cuda_sim.so)
endfunction()

foreach(folder cuda cuda_ops cuda_engine)
    add_subdirectory(${folder})
endforeach()
