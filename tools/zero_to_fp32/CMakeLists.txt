add_executable(zero_to_fp32 main.c overwrite.c results.c)
target_link_libraries(zero_to_fp32 PRIVATE czero_cli)
install(TARGETS zero_to_fp32)
