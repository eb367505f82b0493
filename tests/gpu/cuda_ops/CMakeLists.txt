# The trainer is not linked, since these must build without its packages.
add_library(test_gpu_trials STATIC
    rig.c
    ../cuda/fixture.c
    ${PROJECT_SOURCE_DIR}/tests/train/ops/checks.c
    ${PROJECT_SOURCE_DIR}/tests/train/ops/linear_checks.c
    ${PROJECT_SOURCE_DIR}/tests/train/ops/trial.c
    ${PROJECT_SOURCE_DIR}/tests/train/ops/twins.c
    ${PROJECT_SOURCE_DIR}/train/ops/cuda/workspace.c)
target_link_libraries(test_gpu_trials PUBLIC test_support)

foreach(name twins large range workspace attention epilogues adapted_gate)
    cz_add_gpu_test(${name} LIBRARIES test_gpu_trials)
endforeach()
