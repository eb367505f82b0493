add_executable(zero_train launch.c main.c parent_socket.c signals.c supervise.c task_count.c
                          world.c)
target_link_libraries(zero_train PRIVATE czero_cli czero_train)
# It loads libczero_mpi when it has several ranks, and serves that library's calls.
set_target_properties(zero_train PROPERTIES ENABLE_EXPORTS ON)
add_dependencies(zero_train czero_mpi)
target_compile_definitions(zero_train PRIVATE
    CZ_MPI_LIBRARY="$<TARGET_SONAME_FILE_NAME:czero_mpi>"
    CZ_MPIRUN="$<IF:$<BOOL:${CZ_PORTABLE}>,mpirun,${MPIEXEC_EXECUTABLE}>")
install(TARGETS zero_train)
