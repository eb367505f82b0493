target_sources(czero_train PRIVATE
    backward.c
    config.c
    family.c
    forward.c
    layout.c
    members.c
    modules.c
    pass.c
    random_weights.c
    rotary.c
    sample.c
    slot.c
    staging.c
    steps.c
    tensors.c
    weights.c
    work.c)
