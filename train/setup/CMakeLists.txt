target_sources(czero_train PRIVATE
    advice.c
    base.c
    device.c
    examples.c
    fit.c
    footprint.c
    id2label.c
    inputs.c
    lora_settings.c
    scoring.c
    source_adapter.c
    split.c
    task.c
    threads.c
    tuning.c)
