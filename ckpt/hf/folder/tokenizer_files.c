#include "ckpt/hf/folder/tokenizer_files.h"

#include <stddef.h>

const char *const *cz_tokenizer_file_names(void)
{
    static const char *const names[] = {
        "tokenizer.json",
        "vocab.json",
        "merges.txt",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.txt",
        "tokenizer.model",
        "spiece.model",
        "spm.model",
        "sentencepiece.bpe.model",
        "chat_template.jinja",
        "chat_template.json",
        NULL,
    };
    return names;
}
