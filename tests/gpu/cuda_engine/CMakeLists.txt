set(shared_folder ${CMAKE_CURRENT_SOURCE_DIR}/../../zero/engine)
add_library(test_gpu_engine_support STATIC
    rig.c
    ${shared_folder}/lazy_disk.c
    ${shared_folder}/lender.c
    ${shared_folder}/player.c
    ${shared_folder}/reference.c
    ${shared_folder}/scenario.c
    ${shared_folder}/watch.c)
target_link_libraries(test_gpu_engine_support PUBLIC test_support)

foreach(name lone_rank offload property)
    cz_add_gpu_test(${name} LIBRARIES test_gpu_engine_support)
endforeach()
