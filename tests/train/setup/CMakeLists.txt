cz_add_test(fit LIBRARIES czero_train)
