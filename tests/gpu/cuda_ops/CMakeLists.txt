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

set(names twins range workspace adapted_gate)
# These take minutes under the sanitizers, where `twins` runs the same ops on smaller shapes.
if(NOT CZ_SANITIZE)
    list(APPEND names large attention epilogues)
endif()
foreach(name ${names})
    cz_add_gpu_test(${name} LIBRARIES test_gpu_trials)
endforeach()
