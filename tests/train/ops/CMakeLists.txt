# The model's tests build their reference from these twins too.
add_library(test_twins STATIC twins.c)
target_link_libraries(test_twins PUBLIC test_support)

cz_add_test(vector LIBRARIES czero_train test_twins)
cz_add_test(gemm LIBRARIES czero_train test_twins)
cz_add_test(ops SOURCES checks.c linear_checks.c trial.c LIBRARIES czero_train test_twins)
