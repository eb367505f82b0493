/* Loading data files in tests, with tokenizers whose ids are bytes, and showing the rows. */
#ifndef CZ_TESTS_TRAIN_DATA_LOADING_H
#define CZ_TESTS_TRAIN_DATA_LOADING_H

#include "tests/support/support.h"
#include "tests/train/data/recorded_log.h"
#include "train/data/dataset.h"

/* Rows show them as $ ^ / ? < > */
enum {
    END_ID = 256,
    BEGIN_ID,
    SEPARATOR_ID,
    MASK_ID,
    TURN_ID,
    TURN_END_ID,
    N_IDS
};

typedef enum tokenizer_style {
    LIKE_GPT2,  /* It adds nothing. */
    LIKE_LLAMA, /* ^A and ^A^B, and it has ChatML's template. */
    LIKE_BERT,  /* ^A/ and ^A/B/ with types, and it has a mask token but no end token. */
    UNREADABLE,
    N_STYLES,
} tokenizer_style;

extern tokenizer_style style;
extern size_t n_tokenizer_calls;
extern recorded_log *heard;
extern cz_dataset_options options;
extern cz_dataset *dataset; /* The one that was loaded last. */

/* Sets those for an undecided task, and a decoder like GPT-2 with 6 positions. */
int start_loading(void **state);
int start_chatting(void **state); /* The same, like Llama and with 100. */
int end_loading(void **state);    /* For the group. */

cz_status load_path(const char *path, cz_error *err);
cz_status load(const char *name, const char *text, cz_error *err);
const cz_dataset_info *loaded(void);

/* The whole dataset in file order. It lasts until the next call. */
const cz_batch *whole_batch(cz_epoch epoch);

/* Each row's ids, then a bar. Small ids show as digits, and CZ_NO_TARGET as a dash. */
const char *shown_tokens(void);
const char *shown_targets(void);
const char *shown_types(void);
const char *shown_answers(void); /* With a space after each. */
const char *shown_labels(void);

/* Loads a file, which must succeed, and shows its tokens. */
const char *rows_of(const char *name, const char *text);
/* The same for rows of JSON, of which it shows the targets that there are. */
const char *learnt_of(const char *rows);

#define TURN(role, text, more) "{\"role\": \"" role "\", \"content\": \"" text "\"" more "}"
#define QUESTION TURN("user", "q", "")
#define ANSWER TURN("assistant", "a", "")

#endif
