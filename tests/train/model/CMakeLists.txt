cz_add_test(config LIBRARIES czero_train)
cz_add_test(weights LIBRARIES czero_train)
cz_add_test(pass SOURCES reference.c rig.c LIBRARIES czero_train test_twins)
