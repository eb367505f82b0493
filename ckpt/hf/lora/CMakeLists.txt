target_sources(czero_objects PRIVATE
    adapter.c
    adapter_base.c
    alpha.c
    low_rank.c
    merge.c
    parameters.c)
