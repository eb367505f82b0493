/* Characters in valid UTF-8, and their properties as the `tokenizers` library has them. */
#ifndef CZ_TRAIN_TOKENIZER_UNICODE_H
#define CZ_TRAIN_TOKENIZER_UNICODE_H

#include <utf8proc.h>

#include "core/text.h"

/* SentencePiece's sign for a space. */
#define CZ_SPACE_SIGN 0x2581

static inline bool cz_starts_character(char byte)
{
    return (byte & 0xc0) != 0x80;
}

static inline size_t cz_character_nbytes(char first_byte)
{
    const unsigned char byte = (unsigned char)first_byte;
    return 1U + (byte >= 0xc0) + (byte >= 0xe0) + (byte >= 0xf0);
}

static inline int32_t cz_character_at(const char *text)
{
    int32_t character = (unsigned char)*text;
    if (character >= 0x80)
        utf8proc_iterate((const utf8proc_uint8_t *)text, -1, &character);
    return character;
}

/* Where the character before `offset` starts. */
static inline size_t cz_previous_offset(const char *text, size_t offset)
{
    do {
        offset--;
    } while (offset > 0 && !cz_starts_character(text[offset]));
    return offset;
}

typedef struct cz_spelling {
    char bytes[5]; /* NUL-terminated. */
    uint8_t nbytes;
} cz_spelling;

cz_spelling cz_spell(int32_t character);
cz_status cz_append_character(cz_string *text, int32_t character, cz_error *err);

/* Appends a text in which each `pattern`, which is not empty, has become `content`. */
cz_status cz_append_replaced(cz_string *out, const char *text, size_t nbytes, const char *pattern,
                             const char *content, cz_error *err);

bool cz_is_space(int32_t character);          /* Unicode's White_Space. */
bool cz_is_word_character(int32_t character); /* Unicode's \w. */
bool cz_is_letter(int32_t character);
bool cz_is_number(int32_t character);
bool cz_is_punctuation(int32_t character);

/* A letter, number, symbol or punctuation mark that no normal form joins to what is before it. */
bool cz_is_solid(int32_t character);

bool cz_bert_is_control(int32_t character);
bool cz_bert_is_accent(int32_t character);
bool cz_bert_is_punctuation(int32_t character);
bool cz_bert_is_chinese(int32_t character);

cz_status cz_append_lowercase(cz_string *text, int32_t character, cz_error *err);

typedef struct cz_normal_form {
    bool compatible; /* NFKC or NFKD. */
    bool composed;   /* NFC or NFKC. */
} cz_normal_form;

cz_status cz_append_normal_form(cz_string *out, const char *text, size_t nbytes,
                                cz_normal_form form, cz_error *err);

/* The two characters on either side of a place where a text might be cut. */
typedef struct cz_seam {
    int32_t before;
    int32_t after;
} cz_seam;

#endif
