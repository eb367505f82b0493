foreach(name background damage loader save)
    cz_add_test(${name} LIBRARIES test_engine_support)
endforeach()
