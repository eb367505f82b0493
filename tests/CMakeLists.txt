set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

add_library(test_support STATIC
    support/programs.c
    support/ranks.c
    support/support.c
    support/tables.c)
target_link_libraries(test_support PUBLIC czero_static cz::cmocka)
target_compile_definitions(test_support PUBLIC
    TEST_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
    TEST_BIN_DIR="${PROJECT_BINARY_DIR}/bin")

# cz_add_test(NAME [SOURCES more.c...] [LIBRARIES library...]) builds test_NAME.c of the current
# folder, and registers it as PATH/NAME, with the path below tests/.
function(cz_add_test name)
    cmake_parse_arguments(TEST "" "" "SOURCES;LIBRARIES" ${ARGN})
    get_filename_component(folder ${CMAKE_CURRENT_SOURCE_DIR} NAME)
    add_executable(test_${folder}_${name} test_${name}.c ${TEST_SOURCES})
    target_link_libraries(test_${folder}_${name} PRIVATE ${TEST_LIBRARIES} test_support)
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR}/tests ${CMAKE_CURRENT_SOURCE_DIR})
    add_test(NAME ${path}/${name} COMMAND test_${folder}_${name})
    # Tests run side by side, so idle OpenMP threads must not spin.
    set_tests_properties(${path}/${name} PROPERTIES
        TIMEOUT 600 ENVIRONMENT OMP_WAIT_POLICY=passive)
endfunction()

# What starts the ranks of a test. Open MPI leaks, from plug-ins that no suppression can name.
# Two at once race for one session folder, so such tests take the RESOURCE_LOCK mpirun.
set(CZ_TEST_MPIRUN ${CMAKE_COMMAND} -E env OMP_NUM_THREADS=1 ASAN_OPTIONS=detect_leaks=0
    ${MPIEXEC_EXECUTABLE} --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1
    --mca btl self,vader --mca btl_vader_single_copy_mechanism none --mca mpi_yield_when_idle 1)

foreach(folder core optim ckpt zero tools durability fuzz sim gpu)
    add_subdirectory(${folder})
endforeach()
if(CZ_TRAINER)
    foreach(folder train e2e install)
        add_subdirectory(${folder})
    endforeach()
endif()
