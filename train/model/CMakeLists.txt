target_sources(czero_train PRIVATE
    activations.c
    backward.c
    config.c
    family.c
    forward.c
    graph_build.c
    graph_run.c
    layout.c
    members.c
    modules.c
    pass.c
    random_weights.c
    rotary.c
    sample.c
    staging.c
    weights.c
    work.c)
