target_sources(czero_train PRIVATE
    axis.c
    final_model.c
    folder.c
    guard.c
    history.c
    lora.c
    metrics.c
    metrics_log.c
    model_files.c
    output.c
    picture.c
    sentence.c
    summary.c
    tensorboard.c
    token_rows.c)
