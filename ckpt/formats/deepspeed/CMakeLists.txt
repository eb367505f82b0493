target_sources(czero_objects PRIVATE
    blame.c
    flat.c
    groups.c
    layout.c
    listing.c
    module.c
    pickled.c
    reader.c
    shard.c
    shards.c
    source.c
    stage0.c
    stamp.c)
