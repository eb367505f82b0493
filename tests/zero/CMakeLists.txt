add_subdirectory(config)
add_subdirectory(engine)
add_subdirectory(step)
add_subdirectory(state)
