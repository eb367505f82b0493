target_sources(czero_objects PRIVATE
    memory_estimate.c
    params.c
    placement.c
    plan.c
    retention.c
    scratch.c
    traffic.c)
