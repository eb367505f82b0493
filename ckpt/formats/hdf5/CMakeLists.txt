target_sources(czero_objects PRIVATE
    file.c
    read.c)
