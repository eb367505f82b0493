/* The tokenizer classes of transformers, which supply what a tokenizer's files leave out. */
#ifndef CZ_TRAIN_TOKENIZER_TOKENIZER_CLASS_H
#define CZ_TRAIN_TOKENIZER_TOKENIZER_CLASS_H

typedef enum cz_tokenizer_class {
    CZ_TOKENIZER_OTHER,
    CZ_TOKENIZER_GPT2,
    CZ_TOKENIZER_ROBERTA,
    CZ_TOKENIZER_QWEN2,
    CZ_TOKENIZER_LLAMA,
    CZ_TOKENIZER_GEMMA,
    CZ_TOKENIZER_BERT,
} cz_tokenizer_class;

/* In the order in which transformers numbers the tokens that are new. */
typedef enum cz_token_role {
    CZ_TOKEN_BEGIN,
    CZ_TOKEN_END,
    CZ_TOKEN_UNKNOWN,
    CZ_TOKEN_SEP,
    CZ_TOKEN_PAD,
    CZ_TOKEN_CLS,
    CZ_TOKEN_MASK,
    CZ_N_TOKEN_ROLES,
} cz_token_role;

/* Takes a tokenizer_class or a model_type. */
cz_tokenizer_class cz_tokenizer_class_named(const char *name);

/* The name of the class that transformers gives a model of this type, or NULL. */
const char *cz_tokenizer_class_of_type(const char *model_type);

/* The class that transformers gives it whatever the tokenizer's config names, or NULL. It takes
 * tokenizer.json as it is. */
const char *cz_tokenizer_class_overruling(const char *model_type);

/* The token that has a role unless the files say otherwise, or NULL. */
const char *cz_tokenizer_class_token(cz_tokenizer_class tokenizer_class, cz_token_role role);

#endif
