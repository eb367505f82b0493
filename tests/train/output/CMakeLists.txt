cz_add_test(metrics LIBRARIES czero_train)
