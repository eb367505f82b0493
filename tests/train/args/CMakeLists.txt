cz_add_test(freeze LIBRARIES czero_train)
cz_add_test(resolved_args LIBRARIES czero_cli czero_train)
cz_add_test(train_flags LIBRARIES czero_cli czero_train)
