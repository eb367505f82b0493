/* Inside a tokenizer: the components that text goes through, and the readers that set them up. */
#ifndef CZ_TRAIN_TOKENIZER_COMPONENTS_H
#define CZ_TRAIN_TOKENIZER_COMPONENTS_H

#include "train/tokenizer/added_tokens.h"
#include "train/tokenizer/bpe.h"
#include "train/tokenizer/definition.h"
#include "train/tokenizer/normalizer.h"
#include "train/tokenizer/splitter.h"
#include "train/tokenizer/tokenizer.h"
#include "train/tokenizer/tokenizer_class.h"
#include "train/tokenizer/wordpiece.h"
#include "train/tokenizer/wrapping.h"

#define CZ_MAX_TOKENIZER_FILE_NBYTES ((size_t)128 << 20)

/* What one thread needs to encode. Start it zeroed. */
typedef struct cz_encoder {
    cz_string normalized[2];
    cz_split_scratch splitting;
    cz_bpe_scratch *merging;
} cz_encoder;

struct cz_tokenizer {
    cz_added_tokens added;
    cz_normalizer normalizer;
    cz_splitters splitters;
    cz_vocabulary vocabulary;
    cz_bpe *bpe; /* NULL if the model is WordPiece. */
    cz_wordpiece wordpiece;
    cz_wrapping wrapping;

    int32_t role_ids[CZ_N_TOKEN_ROLES];
    cz_token_list special_ids;
    size_t n_ids;
    cz_repo *repo;

    cz_encoder *encoders; /* The only part that changes once the tokenizer is open. */
    size_t n_encoders;
};

cz_status cz_encode_view(const cz_tokenizer *tokenizer, cz_encoder *encoder, cz_text_view view,
                         cz_token_list *tokens, cz_error *err);

/* Both are NULL for a file that is not there. */
typedef struct cz_json_file {
    const char *path;
    cJSON *root;
} cz_json_file;

/* Returns the status of reading a file, and puts its path before the message of a failure. */
static inline cz_status cz_in_file(const char *path, cz_status status, cz_error *err)
{
    if (status != CZ_OK)
        cz_error_prefix(status, err, "%s", path);
    return status;
}

/* What is needed only while a tokenizer is being read. */
typedef struct cz_tokenizer_files {
    const cz_fs *fs;
    enum cz_tokenizer_form {
        CZ_FORM_DEFINITION,    /* tokenizer.json */
        CZ_FORM_MERGES,        /* vocab.json, with merges.txt */
        CZ_FORM_WORD_LIST,     /* vocab.txt */
        CZ_FORM_SENTENCEPIECE, /* tokenizer.model */
    } form;
    const char *path; /* Of the file that has the vocabulary. */
    const char *merges_path;
    cJSON *definition;
    cz_json_file config;      /* tokenizer_config.json */
    cz_json_file special_map; /* special_tokens_map.json */
    cz_json_file added_list;  /* added_tokens.json */
    cz_tokenizer_class tokenizer_class;
} cz_tokenizer_files;

/* These set up the normalizer, the splitters, the vocabulary and the model. */
cz_status cz_read_components(cz_tokenizer *tokenizer, const cz_tokenizer_files *files,
                             cz_error *err);
cz_status cz_read_sentencepiece(cz_tokenizer *tokenizer, const cz_tokenizer_files *files,
                                cz_error *err);

/* After that, sets up the added tokens, their roles and the wrapping. */
cz_status cz_read_special_tokens(cz_tokenizer *tokenizer, const cz_tokenizer_files *files,
                                 int32_t fallback_end_id, cz_error *err);

/* The token that the settings name for a role, or else the class's, or NULL. */
const char *cz_role_content(const cz_tokenizer_files *files, cz_token_role role);

#endif
