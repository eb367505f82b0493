target_sources(czero_objects PRIVATE
    best.c
    ckpt.c
    find.c)
add_subdirectory(table)
add_subdirectory(formats)
add_subdirectory(export)
add_subdirectory(hf)
