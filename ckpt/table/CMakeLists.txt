target_sources(czero_objects PRIVATE
    audit.c
    read_whole.c
    regroup.c
    table.c
    view.c)
