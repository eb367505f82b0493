target_sources(czero_objects PRIVATE
    arena.c
    classes.c
    file.c
    inflater.c
    legacy.c
    node.c
    opcodes.c
    pickle.c
    records.c
    strided.c
    table.c
    tensor.c
    value.c
    zip.c)
