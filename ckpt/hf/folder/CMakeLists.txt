target_sources(czero_objects PRIVATE
    loadable.c
    model_files.c
    sentence_files.c
    sentence_model.c
    tokenizer_files.c)
