target_sources(czero_train PRIVATE
    accelerator.c
    auto_config.c
    freeze.c
    options.c
    resolved_args.c)
