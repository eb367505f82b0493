target_sources(czero_train PRIVATE
    resume_diff.c
    resumed_args.c
    saving.c
    trainer_state.c)
