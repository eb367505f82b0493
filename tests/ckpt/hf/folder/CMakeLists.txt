cz_add_test(model_files)
