/* The first component: added tokens, such as <|endoftext|>, which are matched literally. */
#ifndef CZ_TRAIN_TOKENIZER_ADDED_TOKENS_H
#define CZ_TRAIN_TOKENIZER_ADDED_TOKENS_H

#include "core/name_map.h"
#include "train/tokenizer/normalizer.h"

typedef struct cz_added_options {
    bool single_word; /* Not within a word. */
    bool lstrip;      /* Swallows the spaces before it. */
    bool rstrip;
    bool normalized; /* Normalized, and sought in the normalized text that the others leave. */
} cz_added_options;

typedef struct cz_added_token {
    char *content;
    int32_t id;
    cz_added_options options;
} cz_added_token;

/* Finds the tokens of one kind. */
typedef struct cz_added_index {
    struct cz_trie_node *nodes;
    size_t n_nodes;
    size_t nodes_capacity;
    bool first_bytes[256];
    /* The bytes between which a cut might change what is found, or what comes of the rest. */
    bool pairs[256][256];
    bool before_cut[256];
    bool after_cut[256];
} cz_added_index;

/* Start it zeroed. */
typedef struct cz_added_tokens {
    cz_added_token *tokens;
    size_t count;
    size_t capacity;
    cz_name_map indices;
    cz_added_index by_kind[2]; /* [normalized] */
} cz_added_tokens;

void cz_added_tokens_clear(cz_added_tokens *added);

/* Adds a token that is not empty, or replaces the id and options of one with this content. */
cz_status cz_added_tokens_put(cz_added_tokens *added, const char *content, int32_t id,
                              cz_added_options options, cz_error *err);

/* Call it once, after the last token is put and before a search. `adds_prefix` tells whether a
 * later component gives a prefix to the text after a token. */
cz_status cz_added_tokens_index(cz_added_tokens *added, const cz_normalizer *normalizer,
                                bool adds_prefix, cz_error *err);

/* Whether tokens of one kind can be sought apart on the two sides of a seam, which has no space
 * before it. */
bool cz_added_tokens_can_cut(const cz_added_tokens *added, bool normalized, cz_seam seam);

/* These give NULL if there is no such token. */
const cz_added_token *cz_added_tokens_by_content(const cz_added_tokens *added, const char *content);
const cz_added_token *cz_added_tokens_by_id(const cz_added_tokens *added, int32_t id);

/* A search through one text. Set the first three fields and leave the others zero. */
typedef struct cz_added_search {
    const char *text;
    size_t nbytes;
    bool normalized; /* Which of the tokens to look for. */
    size_t offset;   /* Where the search goes on. */
    /* The last token found, and the bytes [begin, end) that it takes up with its spaces. */
    int32_t id;
    size_t begin;
    size_t end;
} cz_added_search;

/* Finds the next token: the leftmost, and of those the longest. */
bool cz_added_tokens_next(const cz_added_tokens *added, cz_added_search *search);

#endif
