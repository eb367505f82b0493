target_sources(czero_train PRIVATE
    final_model.c
    folder.c
    guard.c
    lora.c
    metrics.c
    metrics_log.c
    model_files.c
    output.c
    sentence.c
    summary.c
    tensorboard.c)
