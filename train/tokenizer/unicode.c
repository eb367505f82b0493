#include "train/tokenizer/unicode.h"

#include <string.h>
#include <utf8proc.h>

#include "core/memory.h"
#include "core/numbers.h"
#include "train/tokenizer/unicode_tables.h"

#define CAPITAL_DOTTED_I 0x130
#define MAX_DECOMPOSITION 18
/* It composes with nothing, but utf8proc 2.8 drops it after a Hangul syllable. */
#define JAMO_O_YAE 0x11a7

cz_spelling cz_spell(int32_t character)
{
    cz_spelling spelling = {0};
    spelling.nbytes = (uint8_t)utf8proc_encode_char(character, (utf8proc_uint8_t *)spelling.bytes);
    return spelling;
}

cz_status cz_append_character(cz_string *text, int32_t character, cz_error *err)
{
    const cz_spelling spelling = cz_spell(character);
    return cz_string_append(text, spelling.bytes, spelling.nbytes, err);
}

cz_status cz_append_replaced(cz_string *out, const char *text, size_t nbytes, const char *pattern,
                             const char *content, cz_error *err)
{
    const size_t pattern_nbytes = strlen(pattern);
    const size_t content_nbytes = strlen(content);
    size_t done = 0;
    for (size_t i = 0; i + pattern_nbytes <= nbytes; i++) {
        if (i < done || text[i] != pattern[0] || memcmp(text + i, pattern, pattern_nbytes) != 0)
            continue;
        CZ_TRY(cz_string_append(out, text + done, i - done, err));
        CZ_TRY(cz_string_append(out, content, content_nbytes, err));
        done = i + pattern_nbytes;
    }
    return cz_string_append(out, text + done, nbytes - done, err);
}

static bool is_within(int32_t character, const int32_t (*ranges)[2], size_t count)
{
    if (character < ranges[0][0])
        return false;
    while (count > 1) {
        const size_t half = count / 2;
        ranges += ranges[half][0] <= character ? half : 0;
        count -= half;
    }
    return character <= ranges[0][1];
}

static bool has_category(int32_t character, utf8proc_category_t first, utf8proc_category_t last)
{
    const utf8proc_category_t category = utf8proc_category(character);
    return category >= first && category <= last;
}

bool cz_is_space(int32_t c)
{
    if (c < 0x80)
        return c == ' ' || (c >= '\t' && c <= '\r');
    return c == 0x85 || has_category(c, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool cz_is_word_character(int32_t c)
{
    static const int32_t joiners_and_enclosed_letters[][2] = {{0x200c, 0x200d},
                                                              {0x24b6, 0x24e9},
                                                              {0x1f130, 0x1f149},
                                                              {0x1f150, 0x1f169},
                                                              {0x1f170, 0x1f189}};
    /* From LU to NL are the letters, marks, digits and letter numbers. */
    return has_category(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
           utf8proc_category(c) == UTF8PROC_CATEGORY_PC ||
           is_within(c, joiners_and_enclosed_letters, CZ_LENGTH(joiners_and_enclosed_letters));
}

bool cz_is_letter(int32_t c)
{
    return has_category(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool cz_is_number(int32_t c)
{
    return has_category(c, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool cz_is_punctuation(int32_t c)
{
    return has_category(c, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PO);
}

bool cz_is_solid(int32_t c)
{
    const bool is_jamo = c >= 0x1100 && c <= 0x11ff;
    return (cz_is_letter(c) && !is_jamo) ||
           has_category(c, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_SO);
}

bool cz_bert_is_control(int32_t c)
{
    return c == 0 || is_within(c, controls, CZ_LENGTH(controls));
}

bool cz_bert_is_accent(int32_t c)
{
    return is_within(c, accents, CZ_LENGTH(accents));
}

bool cz_bert_is_punctuation(int32_t c)
{
    return !(c >= 'a' && c <= 'z') && is_within(c, punctuation, CZ_LENGTH(punctuation));
}

bool cz_bert_is_chinese(int32_t c)
{
    static const int32_t chinese[][2] = {{0x3400, 0x4dbf},   {0x4e00, 0x9fff},   {0xf900, 0xfaff},
                                         {0x20000, 0x2a6df}, {0x2a700, 0x2b81f}, {0x2b920, 0x2ceaf},
                                         {0x2f800, 0x2fa1f}};
    return is_within(c, chinese, CZ_LENGTH(chinese));
}

cz_status cz_append_lowercase(cz_string *text, int32_t c, cz_error *err)
{
    if (c == CAPITAL_DOTTED_I)
        return cz_string_append(text, "i\xcc\x87", 3, err);
    for (size_t i = 0; i < CZ_LENGTH(newer_capitals) && newer_capitals[i][0] <= c; i++) {
        if (newer_capitals[i][0] == c)
            return cz_append_character(text, newer_capitals[i][1], err);
    }
    return cz_append_character(text, utf8proc_tolower(c), err);
}

/* Decomposed characters that wait to be ordered and composed. */
typedef struct combining_run {
    int32_t *characters;
    size_t count;
    size_t capacity;
} combining_run;

static int combining_class(int32_t character)
{
    return utf8proc_get_property(character)->combining_class;
}

/* A stable sort by combining class. utf8proc's own takes quadratic time. */
static cz_status sort_marks(int32_t *marks, size_t count, cz_error *err)
{
    size_t starts[257] = {0};
    int32_t *sorted = NULL;
    CZ_TRY(CZ_NEW(sorted, count, err));
    for (size_t i = 0; i < count; i++)
        starts[combining_class(marks[i]) + 1]++;
    for (size_t i = 1; i < CZ_LENGTH(starts); i++)
        starts[i] += starts[i - 1];
    for (size_t i = 0; i < count; i++)
        sorted[starts[combining_class(marks[i])]++] = marks[i];
    for (size_t i = 0; i < count; i++)
        marks[i] = sorted[i];
    free(sorted);
    return CZ_OK;
}

static cz_status flush_run(combining_run *r, cz_normal_form form, cz_string *out, cz_error *err)
{
    size_t start = 0;
    for (size_t i = 0; i <= r->count; i++) {
        if (i < r->count && combining_class(r->characters[i]) != 0)
            continue;
        if (i - start > 1)
            CZ_TRY(sort_marks(r->characters + start, i - start, err));
        start = i + 1;
    }
    if (form.composed && r->count > 1)
        r->count = (size_t)utf8proc_normalize_utf32(r->characters, (utf8proc_ssize_t)r->count,
                                                    UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (size_t i = 0; i < r->count; i++)
        CZ_TRY(cz_append_character(out, r->characters[i], err));
    r->count = 0;
    return CZ_OK;
}

static cz_status extend_run(combining_run *r, int32_t character, cz_normal_form form, cz_error *err)
{
    CZ_TRY(CZ_RESERVE(r->characters, r->capacity, r->count + MAX_DECOMPOSITION, err));
    const utf8proc_option_t options = UTF8PROC_DECOMPOSE | (form.compatible ? UTF8PROC_COMPAT : 0);
    r->count += (size_t)utf8proc_decompose_char(character, r->characters + r->count,
                                                MAX_DECOMPOSITION, options, NULL);
    return CZ_OK;
}

/* The bytes at the start that stay as they are, whatever is around them. */
static size_t count_inert(const char *text, size_t nbytes)
{
    size_t count = 0;
    while (count < nbytes && !(text[count] & 0x80))
        count++;
    if (count > 0)
        return count - 1; /* A mark may follow the last. */
    const int32_t c = cz_character_at(text);
    return c == JAMO_O_YAE || is_within(c, newer, CZ_LENGTH(newer)) ? cz_character_nbytes(*text)
                                                                    : 0;
}

cz_status cz_append_normal_form(cz_string *out, const char *text, size_t nbytes,
                                cz_normal_form form, cz_error *err)
{
    combining_run r = {0};
    cz_status status;
    for (size_t i = 0; i < nbytes;) {
        const size_t n_inert = count_inert(text + i, nbytes - i);
        if (n_inert > 0) {
            CZ_TRY_CLEANUP(flush_run(&r, form, out, err));
            CZ_TRY_CLEANUP(cz_string_append(out, text + i, n_inert, err));
            i += n_inert;
        } else {
            CZ_TRY_CLEANUP(extend_run(&r, cz_character_at(text + i), form, err));
            i += cz_character_nbytes(text[i]);
        }
    }
    status = flush_run(&r, form, out, err);

cleanup:
    free(r.characters);
    return status;
}
