add_executable(zero_plan forecast.c main.c report.c)
target_link_libraries(zero_plan PRIVATE czero_cli czero_train)
install(TARGETS zero_plan)
