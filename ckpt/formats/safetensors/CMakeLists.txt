target_sources(czero_objects PRIVATE
    read.c)
