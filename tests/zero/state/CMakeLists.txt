foreach(name background damage save)
    cz_add_test(${name} LIBRARIES test_engine_support)
endforeach()
