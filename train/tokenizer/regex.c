#include "train/tokenizer/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "core/memory.h"
#include "core/numbers.h"
#include "train/tokenizer/definition.h"

#define MAX_PATTERN_NBYTES 4096
/* PCRE2's limit on the work for one match. A run of spaces needs a little for each byte. */
#define BASE_MATCH_LIMIT 100000
#define MATCH_LIMIT_PER_BYTE 8

/* The insides of character classes, as Oniguruma has them in the `tokenizers` library. PCRE2's own
 * \s also takes U+180E, and up to 10.42 its tables are those of Unicode 14, so the letters, marks
 * and numbers that came with Unicode 15 and 16 are listed. */
#define SPACE "\\t-\\r\\x{85}\\p{Z}"
#define NEW_UPPER "\\x{1c89}\\x{a7cb}\\x{a7cc}\\x{a7da}\\x{a7dc}\\x{10d50}-\\x{10d65}"
#define NEW_LOWER "\\x{1c8a}\\x{a7cd}\\x{a7db}\\x{10d70}-\\x{10d85}\\x{1df25}-\\x{1df2a}"
#define NEW_MODIFIERS                                                                              \
    "\\x{10d4e}\\x{10d6f}\\x{16d40}-\\x{16d42}\\x{16d6b}\\x{16d6c}\\x{1e030}-\\x{1e06d}"           \
    "\\x{1e4eb}"
#define NEW_OTHER_LETTERS                                                                          \
    "\\x{105c0}-\\x{105f3}\\x{10d4a}-\\x{10d4d}\\x{10d4f}\\x{10ec2}-\\x{10ec4}"                    \
    "\\x{1123f}\\x{11240}\\x{11380}-\\x{11389}\\x{1138b}\\x{1138e}\\x{11390}-\\x{113b5}"           \
    "\\x{113b7}\\x{113d1}\\x{113d3}\\x{11bc0}-\\x{11be0}\\x{11f02}\\x{11f04}-\\x{11f10}"           \
    "\\x{11f12}-\\x{11f33}\\x{1342f}\\x{13441}-\\x{13446}\\x{13460}-\\x{143fa}"                    \
    "\\x{16100}-\\x{1611d}\\x{16d43}-\\x{16d6a}\\x{18cff}\\x{1b132}\\x{1b155}"                     \
    "\\x{1e4d0}-\\x{1e4ea}\\x{1e5d0}-\\x{1e5ed}\\x{1e5f0}\\x{2b739}\\x{2ebf0}-\\x{2ee5d}"          \
    "\\x{31350}-\\x{323af}"
#define NEW_MARKS                                                                                  \
    "\\x{897}\\x{cf3}\\x{ece}\\x{10d69}-\\x{10d6d}\\x{10efc}-\\x{10eff}\\x{11241}"                 \
    "\\x{113b8}-\\x{113c0}\\x{113c2}\\x{113c5}\\x{113c7}-\\x{113ca}\\x{113cc}-\\x{113d0}"          \
    "\\x{113d2}\\x{113e1}\\x{113e2}\\x{11f00}\\x{11f01}\\x{11f03}\\x{11f34}-\\x{11f3a}"            \
    "\\x{11f3e}-\\x{11f42}\\x{11f5a}\\x{13440}\\x{13447}-\\x{13455}\\x{1611e}-\\x{1612f}"          \
    "\\x{1e08f}\\x{1e4ec}-\\x{1e4ef}\\x{1e5ee}\\x{1e5ef}"
#define LETTER "\\p{L}" NEW_UPPER NEW_LOWER NEW_MODIFIERS NEW_OTHER_LETTERS
#define NEW_DIGITS                                                                                 \
    "\\x{10d40}-\\x{10d49}\\x{116d0}-\\x{116e3}\\x{11bf0}-\\x{11bf9}\\x{11f50}-\\x{11f59}"         \
    "\\x{16130}-\\x{16139}\\x{16d70}-\\x{16d79}\\x{1ccf0}-\\x{1ccf9}\\x{1e4f0}-\\x{1e4f9}"         \
    "\\x{1e5f1}-\\x{1e5fa}"
#define NUMBER "\\p{N}" NEW_DIGITS "\\x{1d2c0}-\\x{1d2d3}"

struct cz_regex {
    pcre2_code *code;
    bool has_jit;
};

struct cz_match {
    pcre2_match_data *data;
    pcre2_match_context *context;
};

typedef struct translation {
    const char *rest;
    bool in_class;
    cz_string out;
} translation;

static bool starts_with_any(const char *text, const char *const *prefixes)
{
    while (*prefixes && !cz_starts_with(text, *prefixes))
        prefixes++;
    return *prefixes != NULL;
}

static size_t escape_nbytes(const char *text)
{
    if (text[1] != '\0' && strchr("rntf !\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~", text[1]))
        return 2;
    size_t length = 0;
    if (cz_starts_with(text, "\\x{"))
        length = strspn(text + 3, "0123456789abcdefABCDEF");
    /* The general categories. */
    if (cz_starts_with(text, "\\p{") && text[3] != '\0' && strchr("LMNPSZ", text[3]))
        length = text[4] >= 'a' && text[4] <= 'z' ? 2 : 1;
    return length > 0 && text[3 + length] == '}' ? length + 4 : 0;
}

/* The length of the next element if both engines read it alike, or else 0. */
static size_t shared_nbytes(const translation *t)
{
    static const char *const groups[] = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>", NULL};
    static const char *const unlike[] = {"^", "$", "(?", "(*", "}+", "}?", "{,", "[]", "[^]", NULL};
    if (t->rest[0] == '\\')
        return escape_nbytes(t->rest);
    if (t->in_class)
        return t->rest[0] != '[' && !cz_starts_with(t->rest, "&&");
    return starts_with_any(t->rest, groups) || !starts_with_any(t->rest, unlike);
}

static cz_status translate_element(translation *t, cz_error *err)
{
    static const struct {
        const char *name;
        const char *members;
        bool is_negated;
    } classes[] = {
        {"\\s", SPACE, false},
        {"\\S", SPACE, true},
        {"\\p{L}", LETTER, false},
        {"\\P{L}", LETTER, true},
        {"\\p{N}", NUMBER, false},
        {"\\P{N}", NUMBER, true},
        {"\\d", "\\p{Nd}" NEW_DIGITS, false},
        {"\\p{Lu}", "\\p{Lu}" NEW_UPPER, false},
        {"\\p{Ll}", "\\p{Ll}" NEW_LOWER, false},
        {"\\p{Lm}", "\\p{Lm}" NEW_MODIFIERS, false},
        {"\\p{Lo}", "\\p{Lo}" NEW_OTHER_LETTERS, false},
        {"\\p{M}", "\\p{M}" NEW_MARKS, false},
    };
    for (size_t i = 0; i < CZ_LENGTH(classes); i++) {
        if (!cz_starts_with(t->rest, classes[i].name) || (t->in_class && classes[i].is_negated))
            continue;
        t->rest += strlen(classes[i].name);
        if (t->in_class)
            return cz_string_format(&t->out, err, "%s", classes[i].members);
        return cz_string_format(&t->out, err, "[%s%s]", classes[i].is_negated ? "^" : "",
                                classes[i].members);
    }
    const char *element = t->rest;
    const size_t nbytes = shared_nbytes(t);
    if (nbytes == 0)
        return cz_refuse_in_tokenizer("in the regex of Split, the syntax at", element, err);
    t->in_class = t->in_class ? *element != ']' : *element == '[';
    t->rest += nbytes;
    return cz_string_append(&t->out, element, nbytes, err);
}

static cz_status regex_failure(const char *action, int code, cz_error *err)
{
    PCRE2_UCHAR cause[128];
    pcre2_get_error_message(code, cause, sizeof cause);
    return cz_fail(err, CZ_ERR_UNSUPPORTED,
                   "PCRE2 cannot %s the pre-tokenizer's regex: %s; tokenize the data beforehand, "
                   "as rows of input_ids",
                   action, (const char *)cause);
}

static cz_status compile(cz_regex *regex, const char *pattern, uint32_t options, cz_error *err)
{
    int code;
    PCRE2_SIZE offset;
    regex->code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_UTF | options,
                                &code, &offset, NULL);
    if (!regex->code)
        return regex_failure("read", code, err);
    uint32_t matches_empty = 0;
    pcre2_pattern_info(regex->code, PCRE2_INFO_MATCHEMPTY, &matches_empty);
    if (matches_empty)
        return cz_refuse_in_tokenizer("a pattern that can match no text in", "Split", err);
    regex->has_jit = pcre2_jit_compile(regex->code, PCRE2_JIT_COMPLETE) == 0;
    return CZ_OK;
}

cz_status cz_regex_create(const char *pattern, bool is_literal, cz_regex **out, cz_error *err)
{
    *out = NULL;
    cz_regex *regex = NULL;
    translation t = {.rest = pattern};
    cz_status status;

    if (!*pattern || strlen(pattern) > MAX_PATTERN_NBYTES)
        return cz_refuse_in_tokenizer("a pattern of 0 or more than 4,096 bytes in", "Split", err);
    CZ_TRY(CZ_NEW(regex, 1, err));
    while (!is_literal && *t.rest)
        CZ_TRY_CLEANUP(translate_element(&t, err));
    CZ_TRY_CLEANUP(is_literal ? compile(regex, pattern, PCRE2_LITERAL, err)
                              : compile(regex, t.out.data, 0, err));
    *out = regex;
    regex = NULL;

cleanup:
    cz_regex_free(regex);
    free(t.out.data);
    return status;
}

void cz_regex_free(cz_regex *regex)
{
    if (!regex)
        return;
    pcre2_code_free(regex->code);
    free(regex);
}

void cz_match_free(cz_match *match)
{
    if (!match)
        return;
    pcre2_match_context_free(match->context);
    pcre2_match_data_free(match->data);
    free(match);
}

static cz_status create_match(cz_match **out, cz_error *err)
{
    cz_match *match = NULL;
    CZ_TRY(CZ_NEW(match, 1, err));
    match->data = pcre2_match_data_create(1, NULL);
    match->context = pcre2_match_context_create(NULL);
    if (!match->data || !match->context) {
        cz_match_free(match);
        return cz_fail(err, CZ_ERR_MEMORY, "out of memory for a regex; free some memory");
    }
    *out = match;
    return CZ_OK;
}

static int find_match(const cz_regex *regex, cz_match *match, cz_text_view view, size_t offset)
{
    const size_t limit = BASE_MATCH_LIMIT + MATCH_LIMIT_PER_BYTE * view.nbytes;
    pcre2_set_match_limit(match->context, (uint32_t)cz_min(limit, UINT32_MAX));
    /* Checking the UTF-8 would read the rest of the text for every match. */
    return (regex->has_jit ? pcre2_jit_match : pcre2_match)(regex->code, (PCRE2_SPTR)view.data,
                                                            view.nbytes, offset, PCRE2_NO_UTF_CHECK,
                                                            match->data, match->context);
}

cz_status cz_regex_split(const cz_regex *regex, cz_match **match, cz_text_view view,
                         cz_text_visitor *visit, void *context, cz_error *err)
{
    if (!*match)
        CZ_TRY(create_match(match, err));
    const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer((*match)->data);
    for (size_t done = 0; done < view.nbytes;) {
        const int code = find_match(regex, *match, view, done);
        if (code == PCRE2_ERROR_NOMATCH)
            return visit(context, cz_text_subview(view, done, view.nbytes), err);
        if (code < 0)
            return regex_failure("run", code, err);
        const size_t begin = bounds[0];
        const size_t end = bounds[1];
        if (begin > done)
            CZ_TRY(visit(context, cz_text_subview(view, done, begin), err));
        CZ_TRY(visit(context, cz_text_subview(view, begin, end), err));
        done = end;
    }
    return CZ_OK;
}
