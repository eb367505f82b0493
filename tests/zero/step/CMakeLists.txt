foreach(name pipeline property shards)
    cz_add_test(${name} LIBRARIES test_engine_support)
endforeach()
