add_subdirectory(safetensors)
add_subdirectory(torch)
add_subdirectory(deepspeed)
