cz_add_test(complete)
