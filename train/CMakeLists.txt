# The trainer: a private library, to which each folder adds its sources and dependencies.
add_library(czero_train STATIC
    log.c
    task.c)
target_link_libraries(czero_train PUBLIC czero_static)

add_subdirectory(hub)
add_subdirectory(tokenizer)
add_subdirectory(prepare)
add_subdirectory(data)
add_subdirectory(ops)
add_subdirectory(model)
add_subdirectory(args)
add_subdirectory(setup)
add_subdirectory(resume)
add_subdirectory(output)
add_subdirectory(loop)
