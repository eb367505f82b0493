set(sources dump.c ../recorded_log.c)
cz_add_test(files SOURCES ${sources} LIBRARIES czero_train ZLIB::ZLIB)
cz_add_test(property SOURCES ${sources} LIBRARIES czero_train ZLIB::ZLIB)
