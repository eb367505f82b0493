target_sources(czero_train PRIVATE
    advice.c
    base.c
    device.c
    examples.c
    fit.c
    footprint.c
    id2label.c
    inputs.c
    scoring.c
    split.c
    task.c
    threads.c
    tuning.c)
