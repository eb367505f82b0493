target_sources(czero_train PRIVATE
    best.c
    evaluation.c
    freeze_schedule.c
    loop.c
    microbatches.c
    prepare_only.c
    progress.c
    trainer.c)
