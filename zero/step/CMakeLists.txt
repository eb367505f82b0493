target_sources(czero_objects PRIVATE
    discard.c
    gather_reduce.c
    gradient_sum.c
    hyperparams.c
    negotiate.c
    offload.c
    overflow.c
    pipeline.c
    step.c
    tied_grads.c)
