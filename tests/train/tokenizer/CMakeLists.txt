cz_add_test(chat LIBRARIES czero_train)
cz_add_test(tokenizer LIBRARIES czero_train)
cz_add_test(shapes LIBRARIES czero_train)

add_executable(encode_corpus EXCLUDE_FROM_ALL encode_corpus.c)
target_link_libraries(encode_corpus PRIVATE czero_train test_support)
