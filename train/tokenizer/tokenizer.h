/* Text to token ids and back, with the same ids as Hugging Face's `tokenizers` library. Whatever in
 * a tokenizer's files would change the ids is honoured, or refused by name. */
#ifndef CZ_TRAIN_TOKENIZER_TOKENIZER_H
#define CZ_TRAIN_TOKENIZER_TOKENIZER_H

#include "ckpt/hf/folder/tokenizer_files.h"
#include "core/fs.h"
#include "core/text.h"
#include "train/hub/repo.h"
#include "train/tokenizer/tokens.h"

typedef struct cz_tokenizer cz_tokenizer;

/* Reads tokenizer.json, or else the older files, and the settings beside them. Use it from one
 * thread at a time. The end token is `fallback_end_id` (the model's eos_token_id, or CZ_NO_TOKEN)
 * if those name none. */
cz_status cz_tokenizer_open(cz_repo *repo, int32_t fallback_end_id, cz_tokenizer **out,
                            cz_error *err);
/* The same, but the paths that `repo` gives are read through `fs`. */
cz_status cz_tokenizer_open_on(const cz_fs *fs, cz_repo *repo, int32_t fallback_end_id,
                               cz_tokenizer **out, cz_error *err);
void cz_tokenizer_close(cz_tokenizer *tokenizer); /* Accepts NULL. */

/* From now on it first puts text in lower case, as with sentence-transformers' do_lower_case. */
cz_status cz_tokenizer_lower_case(cz_tokenizer *tokenizer, cz_error *err);

/* The repo that the tokenizer was read from. */
cz_repo *cz_tokenizer_repo(const cz_tokenizer *tokenizer);
size_t cz_tokenizer_n_ids(const cz_tokenizer *tokenizer); /* The highest id, plus 1. */

/* Each is CZ_NO_TOKEN if it has none. */
int32_t cz_tokenizer_begin_id(const cz_tokenizer *tokenizer);
int32_t cz_tokenizer_end_id(const cz_tokenizer *tokenizer);
int32_t cz_tokenizer_pad_id(const cz_tokenizer *tokenizer);
int32_t cz_tokenizer_mask_id(const cz_tokenizer *tokenizer);

/* Whether the id is among transformers' all_special_ids. */
bool cz_tokenizer_is_special(const cz_tokenizer *tokenizer, int32_t id);

/* Appends the ids of `nbytes` of valid UTF-8. No special token is added, but those that the text
 * spells out are recognized. */
cz_status cz_tokenizer_encode(cz_tokenizer *tokenizer, const char *text, size_t nbytes,
                              cz_token_list *tokens, cz_error *err);

typedef struct cz_text {
    const char *data;
    size_t nbytes;
} cz_text;

/* The same for many texts, each into its own list, on all of the rank's threads. */
cz_status cz_tokenizer_encode_each(cz_tokenizer *tokenizer, const cz_text *texts, size_t n_texts,
                                   cz_token_list *lists, cz_error *err);

/* Where a piece lies in a text that is too long to hold. It is the first until some are taken. */
typedef struct cz_piece_place {
    bool is_first;
    bool is_last;
} cz_piece_place;

/* The same for such a piece, on all threads, so that the pieces give the ids of the whole. Unless
 * it is the last, only `*used_nbytes` are taken, which may be none: the rest starts the next. */
cz_status cz_tokenizer_encode_piece(cz_tokenizer *tokenizer, cz_text piece, cz_piece_place place,
                                    size_t *used_nbytes, cz_token_list *tokens, cz_error *err);

/* The special tokens that add_special_tokens=True puts around one text or a pair. */
size_t cz_tokenizer_n_wrapping(const cz_tokenizer *tokenizer, bool is_pair);

typedef struct cz_wrapped {
    cz_token_list tokens;
    cz_token_list types; /* One for each token. */
    bool was_cut;
} cz_wrapped;

/* Replaces `out` with a text, or with a pair if `second` is not NULL, among those tokens. It is cut
 * as by truncation="longest_first" to `max_tokens`, which must be more than the wrapping. */
cz_status cz_tokenizer_wrap(const cz_tokenizer *tokenizer, const cz_token_list *first,
                            const cz_token_list *second, size_t max_tokens, cz_wrapped *out,
                            cz_error *err);

/* Appends the bytes that the ids stand for, which may begin or end within a character. An id that
 * is not in the vocabulary stands for none. */
cz_status cz_tokenizer_decode(const cz_tokenizer *tokenizer, const int32_t *ids, size_t count,
                              cz_string *text, cz_error *err);

#endif
