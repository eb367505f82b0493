/* Recognizes a chat template, and says what it renders for system, user and assistant turns. */
#ifndef CZ_TRAIN_TOKENIZER_CHAT_TEMPLATE_H
#define CZ_TRAIN_TOKENIZER_CHAT_TEMPLATE_H

#include "core/text.h"

typedef enum cz_chat_style {
    CZ_CHAT_UNKNOWN,
    CZ_CHAT_CHATML,
    CZ_CHAT_LLAMA3,
    CZ_CHAT_LLAMA3_PROMPTING, /* It always ends with the start of another assistant's turn. */
    CZ_CHAT_LLAMA3_DATED,     /* It always has a system turn, which starts with two dates. */
} cz_chat_style;

typedef struct cz_chat_template {
    cz_chat_style style;
    char *default_system; /* ChatML's message where a chat starts with none. May be NULL. */
    uint64_t fingerprint;
} cz_chat_template;

/* The caller frees `default_system`, also after a failure. */
cz_status cz_chat_recognize(const char *jinja, cz_chat_template *out, cz_error *err);

#endif
