cz_add_test(low_rank)
