set(shared_folder ${CMAKE_CURRENT_SOURCE_DIR}/../../zero/engine)
cz_add_gpu_test(property
    SOURCES ${shared_folder}/lender.c ${shared_folder}/player.c ${shared_folder}/reference.c
            ${shared_folder}/scenario.c)
