/* The regular expressions of pre-tokenizers, which are written for Oniguruma and run by PCRE2. */
#ifndef CZ_TRAIN_TOKENIZER_REGEX_H
#define CZ_TRAIN_TOKENIZER_REGEX_H

#include "train/tokenizer/text_view.h"

typedef struct cz_regex cz_regex; /* Threads may share one. */

/* Refuses syntax that the two engines might read differently, and whatever can match nothing. */
cz_status cz_regex_create(const char *pattern, bool is_literal, cz_regex **out, cz_error *err);
void cz_regex_free(cz_regex *regex); /* Accepts NULL. */

/* One thread's memory for matching. It starts as NULL. */
typedef struct cz_match cz_match;
void cz_match_free(cz_match *match); /* Accepts NULL. */

/* Visits each match, and the text between two. The visitor may use `match` too. */
cz_status cz_regex_split(const cz_regex *regex, cz_match **match, cz_text_view view,
                         cz_text_visitor *visit, void *context, cz_error *err);

#endif
