target_sources(czero_objects PRIVATE
    allocate.c
    buffer_pool.c
    checks.c
    create.c
    engine.c
    freeze.c
    master_io.c
    ram_check.c
    shard_buffer.c
    state_io.c
    streams.c
    warm_up.c
    working_memory.c)
