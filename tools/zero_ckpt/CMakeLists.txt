add_executable(zero_ckpt
    compare.c
    diff.c
    input.c
    inspect.c
    main.c
    salvage.c
    verify.c)
target_link_libraries(zero_ckpt PRIVATE czero_cli)
install(TARGETS zero_ckpt)
