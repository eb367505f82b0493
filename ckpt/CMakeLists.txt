target_sources(czero_objects PRIVATE
    audit.c
    best.c
    ckpt.c
    find.c
    hdf5_file.c
    hdf5_read.c
    model_config.c
    read_whole.c
    safetensors_read.c
    table.c
    view.c)
foreach(folder native torch deepspeed export weights)
    add_subdirectory(${folder})
endforeach()
