target_sources(czero_train PRIVATE
    added_tokens.c
    bpe.c
    chat.c
    chat_template.c
    components.c
    decoding.c
    loading.c
    normalizer.c
    parallel.c
    regex.c
    sentencepiece.c
    special_tokens.c
    splitter.c
    tokenizer.c
    tokenizer_class.c
    tokens.c
    unicode.c
    vocabulary.c
    wordpiece.c
    wrapping.c)
target_link_libraries(czero_train PRIVATE cz::pcre2 cz::utf8proc)
