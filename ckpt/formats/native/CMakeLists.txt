target_sources(czero_objects PRIVATE
    attachments.c
    belongings.c
    manifest_read.c
    manifest_write.c
    prune.c
    reader.c
    shard.c
    shard_hdf5.c
    tags.c)
