cz_add_test(metrics LIBRARIES czero_train)
cz_add_test(picture LIBRARIES czero_train)
