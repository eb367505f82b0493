#include "train/tokenizer/tokenizer_class.h"

#include <string.h>

#include "core/numbers.h"
#include "core/text.h"

#define END_OF_TEXT "<|endoftext|>"

static const struct {
    const char *class_name;
    const char *model_type;
    cz_tokenizer_class tokenizer_class;
} names[] = {
    {"GPT2Tokenizer", "gpt2", CZ_TOKENIZER_GPT2},
    {"RobertaTokenizer", "roberta", CZ_TOKENIZER_ROBERTA},
    {"Qwen2Tokenizer", "qwen2", CZ_TOKENIZER_QWEN2},
    {"Qwen2Tokenizer", "qwen3", CZ_TOKENIZER_QWEN2},
    {"GemmaTokenizer", "gemma3_text", CZ_TOKENIZER_GEMMA},
    {"LlamaTokenizer", "llama", CZ_TOKENIZER_LLAMA},
    {"LlamaTokenizer", "mistral", CZ_TOKENIZER_LLAMA},
    {"BertTokenizer", "bert", CZ_TOKENIZER_BERT},
    {"DistilBertTokenizer", "distilbert", CZ_TOKENIZER_BERT},
};

static const char *const tokens[][CZ_N_TOKEN_ROLES] = {
    [CZ_TOKENIZER_GPT2] = {END_OF_TEXT, END_OF_TEXT, END_OF_TEXT},
    [CZ_TOKENIZER_ROBERTA] = {"<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"},
    [CZ_TOKENIZER_QWEN2] = {NULL, END_OF_TEXT, END_OF_TEXT, NULL, END_OF_TEXT},
    [CZ_TOKENIZER_LLAMA] = {"<s>", "</s>", "<unk>"},
    [CZ_TOKENIZER_GEMMA] = {"<bos>", "<eos>", "<unk>", NULL, "<pad>", NULL, "<mask>"},
    [CZ_TOKENIZER_BERT] = {NULL, NULL, "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"},
};

cz_tokenizer_class cz_tokenizer_class_named(const char *name)
{
    for (size_t i = 0; i < CZ_LENGTH(names); i++) {
        /* A class may end in "Fast". */
        if (cz_starts_with(name, names[i].class_name) || strcmp(name, names[i].model_type) == 0)
            return names[i].tokenizer_class;
    }
    return CZ_TOKENIZER_OTHER;
}

const char *cz_tokenizer_class_of_type(const char *model_type)
{
    for (size_t i = 0; i < CZ_LENGTH(names); i++) {
        if (strcmp(model_type, names[i].model_type) == 0)
            return names[i].class_name;
    }
    return NULL;
}

/* Phi's tokenizers name the classes of Llama and GPT-2, which split a text otherwise. */
const char *cz_tokenizer_class_overruling(const char *model_type)
{
    return strcmp(model_type, "phi3") == 0 ? "PreTrainedTokenizerFast" : NULL;
}

const char *cz_tokenizer_class_token(cz_tokenizer_class tokenizer_class, cz_token_role role)
{
    return tokens[tokenizer_class][role];
}
