add_library(test_engine_support STATIC
    fixture.c lazy_disk.c lender.c player.c reference.c scenario.c watch.c whole_run.c)
target_link_libraries(test_engine_support PUBLIC test_support)

foreach(name caller errors freeze memory ram)
    cz_add_test(${name} LIBRARIES test_engine_support)
endforeach()

if(MPI_C_FOUND)
    foreach(name mpi large)
        add_executable(test_engine_${name} test_${name}.c)
        target_link_libraries(test_engine_${name} PRIVATE test_engine_support czero_mpi_static)
    endforeach()
    add_test(NAME zero/engine/mpi COMMAND ${CZ_TEST_MPIRUN} -n 3 $<TARGET_FILE:test_engine_mpi> 3)
    set_tests_properties(zero/engine/mpi PROPERTIES TIMEOUT 600 RESOURCE_LOCK mpirun)
    add_custom_target(large_test USES_TERMINAL
        COMMAND ${CZ_TEST_MPIRUN} -n 2 $<TARGET_FILE:test_engine_large>)
endif()
