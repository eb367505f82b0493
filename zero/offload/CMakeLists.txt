target_sources(czero_objects PRIVATE
    download.c
    offload.c
    swap_in.c
    sweep.c)
