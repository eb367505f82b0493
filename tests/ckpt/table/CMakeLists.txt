cz_add_test(table)
