cz_add_test(read)
