/* The pre-tokenizers: components that cut text into words, across which no token may reach. */
#ifndef CZ_TRAIN_TOKENIZER_SPLITTER_H
#define CZ_TRAIN_TOKENIZER_SPLITTER_H

#include "core/json.h"
#include "train/tokenizer/regex.h"
#include "train/tokenizer/unicode.h"

#define CZ_MAX_SPLITTERS 8

typedef enum cz_prefixing {
    CZ_PREFIX_NEVER,
    CZ_PREFIX_FIRST, /* Only the start of the text. */
    CZ_PREFIX_ALWAYS,
} cz_prefixing;

typedef struct cz_splitter {
    enum cz_split_rule {
        CZ_SPLIT_NOWHERE,
        CZ_SPLIT_WORDS,   /* By the regex of GPT-2, Llama 3, Qwen2, Mistral or o200k. */
        CZ_SPLIT_NUMBERS, /* By a regex that sets digits apart. */
        CZ_SPLIT_MATCHES, /* By a regex of which nothing is known. */
        CZ_SPLIT_AT_SPACE_SIGNS,
        CZ_SPLIT_AFTER_SPACES,
        CZ_SPLIT_BERT,
    } rule;
    cz_regex *regex;
    cz_spelling space_sign; /* What spaces become, and the prefix of a view that lacks it. */
    cz_prefixing prefixing;
} cz_splitter;

/* Each splitter cuts the words that the splitter before it made. Start it zeroed. */
typedef struct cz_splitters {
    cz_splitter items[CZ_MAX_SPLITTERS];
    size_t count;
    bool is_byte_level; /* The model is to read bytes, not characters. */
} cz_splitters;

void cz_splitters_clear(cz_splitters *splitters);

/* Adds a tokenizer.json's "pre_tokenizer". As in transformers, the add_prefix_space in `config`
 * wins over that of a ByteLevel that stands alone. */
cz_status cz_splitters_read(cz_splitters *splitters, const cJSON *component, const cJSON *config,
                            cz_error *err);

/* What transformers' classes use with the older files. */
cz_status cz_splitters_add_gpt2(cz_splitters *splitters, bool adds_prefix, cz_error *err);
cz_status cz_splitters_add_qwen2(cz_splitters *splitters, bool adds_prefix, cz_error *err);
cz_status cz_splitters_add_llama(cz_splitters *splitters, cz_prefixing prefixing, cz_error *err);
cz_status cz_splitters_add_bert(cz_splitters *splitters, cz_error *err);

cz_prefixing cz_splitters_prefixing(const cz_splitters *splitters); /* The most that any does. */

/* One thread's memory. Start it zeroed. */
typedef struct cz_split_scratch {
    cz_match *match;
    cz_string texts[CZ_MAX_SPLITTERS];
} cz_split_scratch;

void cz_split_scratch_clear(cz_split_scratch *scratch);

/* Visits the words of a view that is not empty, in order. */
cz_status cz_split(const cz_splitters *splitters, cz_split_scratch *scratch, cz_text_view view,
                   cz_text_visitor *visit, void *context, cz_error *err);

typedef enum cz_seam_fate {
    CZ_SEAM_UNSURE,
    CZ_SEAM_BETWEEN_WORDS,
    CZ_SEAM_WITHIN_WORD,
} cz_seam_fate;

/* What becomes of a seam that cz_normalize_seam() accepted. Unless that is unsure, the two sides
 * can be split apart, and `seam` is left as the model would see it. */
cz_seam_fate cz_split_seam(const cz_splitters *splitters, cz_seam *seam);

#endif
