target_sources(czero_train PRIVATE
    accelerator.c
    auto_config.c
    flags.c
    freeze.c
    options.c
    resolved_args.c)
