target_sources(czero_objects PRIVATE
    assemble.c
    conversions.c
    index.c
    model_config.c
    names.c
    open.c
    record.c)
add_subdirectory(base)
add_subdirectory(folder)
add_subdirectory(lora)
