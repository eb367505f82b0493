add_executable(zero_train launch.c main.c parent_socket.c signals.c supervise.c task_count.c)
target_link_libraries(zero_train PRIVATE czero_cli czero_train czero_mpi_static)
target_compile_definitions(zero_train PRIVATE CZ_MPIRUN="${MPIEXEC_EXECUTABLE}")
install(TARGETS zero_train)
