cz_add_test(formats SOURCES samples.c)
cz_add_test(folders SOURCES samples.c)
cz_add_test(failures SOURCES samples.c ../../core/faulty_fs.c)
cz_add_test(hdf5)
