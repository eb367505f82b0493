cz_add_test(damage SOURCES cases.c ../../../core/faulty_fs.c)
cz_add_test(reading SOURCES cases.c ../../../core/faulty_fs.c)
cz_add_test(settings SOURCES cases.c LIBRARIES torch_test_support)
