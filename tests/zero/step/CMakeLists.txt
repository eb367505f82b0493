foreach(name pipeline property replay retention shards)
    cz_add_test(${name} LIBRARIES test_engine_support)
endforeach()
