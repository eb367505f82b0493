set(names bad_input configs container evaluation foreign heads packed pipeline reference
    replacing resume runs saving tasks)
foreach(name ${names})
    cz_add_test(${name} SOURCES results.c)
    add_dependencies(test_e2e_${name} zero_train zero_to_fp32)
endforeach()
target_compile_definitions(test_e2e_reference PRIVATE DEVICE="cpu")

foreach(name folder nvme preemption)
    cz_add_test(${name} SOURCES results.c running.c)
    add_dependencies(test_e2e_${name} zero_train zero_to_fp32)
endforeach()
target_link_libraries(test_e2e_folder PRIVATE czero_train)
target_link_options(test_e2e_folder PRIVATE LINKER:--wrap=flock)

add_dependencies(test_e2e_nvme zero_ckpt)
add_dependencies(test_e2e_resume zero_ckpt)
add_dependencies(test_e2e_evaluation zero_ckpt)
cz_add_test(plan SOURCES planning.c results.c LIBRARIES czero_cli czero_train)
add_dependencies(test_e2e_plan zero_plan zero_train)
add_dependencies(test_e2e_pipeline zero_ckpt zero_plan)
add_dependencies(test_e2e_saving zero_plan)
add_dependencies(test_e2e_tasks zero_ckpt zero_plan)

# The reference runs on GPUs. tests/gpu.sh runs it on real ones, and the suite on simulated ones.
add_executable(test_e2e_gpu test_reference.c results.c)
target_compile_definitions(test_e2e_gpu PRIVATE DEVICE="cuda")
target_link_libraries(test_e2e_gpu PRIVATE test_support)
add_dependencies(test_e2e_gpu zero_train zero_to_fp32)
if(TARGET czero_cuda_sim)
    foreach(name offload simulated)
        cz_add_test(${name} SOURCES results.c simulated.c)
        add_dependencies(test_e2e_${name} zero_train zero_to_fp32 zero_plan)
    endforeach()
    set(simulated e2e/offload e2e/simulated)
    if(NOT CZ_SANITIZE) # It opens 8 GPUs some 50 times.
        cz_add_test(traffic SOURCES planning.c results.c simulated.c
                    LIBRARIES czero_cli czero_train)
        add_dependencies(test_e2e_traffic zero_plan)
        list(APPEND simulated e2e/traffic)
    endif()
    # The sanitizers get one run of each model family and one pipeline. The others take the same
    # paths through the host's code.
    set(cases gemma3-* gpt2-* gpt2cls-* llama-* phi3-* pipeline-* qwen3-* roberta-* thaw-*)
    if(CZ_SANITIZE)
        set(cases gemma3-windows gpt2-fp16 pipeline-trained-tied roberta-mlm-frozen)
    endif()
    foreach(case ${cases})
        string(REGEX REPLACE "-.*" "" family ${case})
        add_test(NAME e2e/gpu_${family} COMMAND test_e2e_gpu ${case})
        list(APPEND simulated e2e/gpu_${family})
    endforeach()
    add_test(NAME e2e/gpu_shared COMMAND test_e2e_gpu ranks_on_one_gpu)
    add_test(NAME e2e/gpu_offload COMMAND test_e2e_gpu disks_and_ratios)
    list(APPEND simulated e2e/gpu_shared e2e/gpu_offload)
    set_tests_properties(${simulated} PROPERTIES
        TIMEOUT 1800
        COST 100 # They are the longest, so they start first.
        ENVIRONMENT "OMP_WAIT_POLICY=passive;CZ_CUDA_MODULE=$<TARGET_FILE:czero_cuda_sim>")
endif()

find_package(Python3 3.11 QUIET COMPONENTS Interpreter)
if(Python3_FOUND AND NOT CZ_SANITIZE)
    add_test(NAME e2e/predict
             COMMAND Python3::Interpreter -B ${PROJECT_SOURCE_DIR}/tools/bench/predict.py
                     --bin $<TARGET_FILE_DIR:zero_plan>)
endif()
if(TARGET czero_cuda_sim AND Python3_FOUND AND NOT CZ_SANITIZE)
    add_test(NAME e2e/host_bytes
             COMMAND Python3::Interpreter -B ${PROJECT_SOURCE_DIR}/tools/bench/host_bytes.py
                     --build ${PROJECT_BINARY_DIR} --only-target)
endif()
