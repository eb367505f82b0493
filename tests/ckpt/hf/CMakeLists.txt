foreach(name complete low_rank model_config model_files open)
    cz_add_test(${name})
endforeach()
