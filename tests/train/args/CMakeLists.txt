cz_add_test(freeze LIBRARIES czero_train)
cz_add_test(resolved_args LIBRARIES czero_train_cli)
