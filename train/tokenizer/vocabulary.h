/* A model's table of tokens. Byte-level tokens are spelt in an alphabet of 256 printable
 * characters, one for each byte. */
#ifndef CZ_TRAIN_TOKENIZER_VOCABULARY_H
#define CZ_TRAIN_TOKENIZER_VOCABULARY_H

#include "core/json.h"
#include "train/tokenizer/tokens.h"

#define CZ_MAX_TOKEN_ID ((1 << 24) - 1)

/* Start it zeroed. */
typedef struct cz_vocabulary {
    cz_string spellings; /* Each ends in a NUL. */
    uint32_t *starts;    /* [id_limit]: the place of each id's spelling plus 1, or 0 if none. */
    size_t id_limit;
    size_t starts_capacity;
    struct cz_vocabulary_slot *slots; /* A hash table that is at most half full. */
    size_t n_slots;
    size_t n_spellings; /* Different ones. */
    size_t longest_nbytes;
} cz_vocabulary;

void cz_vocabulary_clear(cz_vocabulary *vocabulary);

/* Takes UTF-8 without a NUL. A spelling that comes again is given the later id. */
cz_status cz_vocabulary_add(cz_vocabulary *vocabulary, const char *spelling, size_t nbytes,
                            size_t id, cz_error *err);

/* Adds an object of spellings and ids. */
cz_status cz_vocabulary_read(cz_vocabulary *vocabulary, const cJSON *object, cz_error *err);

/* These give CZ_NO_TOKEN if there is no such token. */
int32_t cz_vocabulary_find(const cz_vocabulary *vocabulary, const char *spelling, size_t nbytes);
int32_t cz_vocabulary_id(const cz_vocabulary *vocabulary, const char *spelling);

/* NULL if no token has the id. */
const char *cz_vocabulary_spelling(const cz_vocabulary *vocabulary, int32_t id);

/* The byte-level alphabet. A character outside it gives false. */
int32_t cz_character_for_byte(unsigned char byte);
bool cz_byte_for_character(int32_t character, unsigned char *byte);

#endif
