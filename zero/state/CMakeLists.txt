target_sources(czero_objects PRIVATE
    checksum.c
    load.c
    loader.c
    reload.c
    save.c
    save_capture.c
    save_commit.c
    save_shards.c
    saving.c
    snapshot.c
    state_dict.c)
