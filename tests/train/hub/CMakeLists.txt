foreach(name cache download server)
    cz_add_test(${name} SOURCES fixture.c mock_hub.c ../data/recorded_log.c LIBRARIES czero_train)
endforeach()
