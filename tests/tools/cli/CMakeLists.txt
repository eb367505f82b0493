cz_add_test(console LIBRARIES czero_cli)
cz_add_test(flags LIBRARIES czero_cli)
