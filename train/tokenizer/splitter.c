#include "train/tokenizer/splitter.h"

#include <stdlib.h>

#include "core/numbers.h"
#include "train/tokenizer/definition.h"

#define GPT2_WORDS                                                                                 \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LETTERS CONTRACTION "|" LEAD "\\p{L}+"
#define SIGNS " ?[^\\s\\p{L}\\p{N}]+"
#define QWEN2_WORDS LETTERS "|\\p{N}|" SIGNS "[\\r\\n]*|" SPACES
#define LLAMA3_WORDS LETTERS "|\\p{N}{1,3}|" SIGNS "[\\r\\n]*|" SPACES

#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define CASED(ending) LEAD UPPER "*" LOWER "+" ending "|" LEAD UPPER "+" LOWER "*" ending
#define MISTRAL_WORDS CASED("") "|\\p{N}|" SIGNS "[\\r\\n/]*|" SPACES
#define O200K_WORDS CASED(CONTRACTION "?") "|\\p{N}{1,3}|" SIGNS "[\\r\\n/]*|" SPACES

/* The library takes the digits for its Digits component from Rust, which is at Unicode 17. */
#define DIGIT "[\\p{N}\\x{11de0}-\\x{11de9}\\x{16ff4}-\\x{16ff6}]"

void cz_splitters_clear(cz_splitters *splitters)
{
    for (size_t i = 0; i < splitters->count; i++)
        cz_regex_free(splitters->items[i].regex);
    *splitters = (cz_splitters){0};
}

/* `pattern` may be NULL. */
static cz_status add(cz_splitters *splitters, cz_splitter splitter, const char *pattern,
                     bool is_literal, cz_error *err)
{
    if (splitters->count == CZ_MAX_SPLITTERS)
        return cz_refuse_in_tokenizer("more than 8 components in the", "pre_tokenizer", err);
    if (pattern)
        CZ_TRY(cz_regex_create(pattern, is_literal, &splitter.regex, err));
    splitters->items[splitters->count++] = splitter;
    return CZ_OK;
}

static cz_status add_rule(cz_splitters *splitters, enum cz_split_rule rule, const char *pattern,
                          cz_error *err)
{
    return add(splitters, (cz_splitter){.rule = rule}, pattern, false, err);
}

static cz_status add_byte_level(cz_splitters *splitters, bool splits, bool adds_prefix,
                                cz_error *err)
{
    splitters->is_byte_level = true;
    const cz_splitter splitter = {.rule = splits ? CZ_SPLIT_WORDS : CZ_SPLIT_NOWHERE,
                                  .space_sign = cz_spell(' '),
                                  .prefixing = adds_prefix ? CZ_PREFIX_ALWAYS : CZ_PREFIX_NEVER};
    return add(splitters, splitter, splits ? GPT2_WORDS : NULL, false, err);
}

static cz_status add_metaspace(cz_splitters *splitters, int32_t sign, bool splits,
                               cz_prefixing prefixing, cz_error *err)
{
    const cz_splitter splitter = {.rule = splits ? CZ_SPLIT_AT_SPACE_SIGNS : CZ_SPLIT_NOWHERE,
                                  .space_sign = cz_spell(sign),
                                  .prefixing = prefixing};
    return add(splitters, splitter, NULL, false, err);
}

cz_status cz_splitters_add_gpt2(cz_splitters *splitters, bool adds_prefix, cz_error *err)
{
    return add_byte_level(splitters, true, adds_prefix, err);
}

cz_status cz_splitters_add_qwen2(cz_splitters *splitters, bool adds_prefix, cz_error *err)
{
    CZ_TRY(add_rule(splitters, CZ_SPLIT_WORDS, QWEN2_WORDS, err));
    return add_byte_level(splitters, false, adds_prefix, err);
}

cz_status cz_splitters_add_llama(cz_splitters *splitters, cz_prefixing prefixing, cz_error *err)
{
    return add_metaspace(splitters, CZ_SPACE_SIGN, false, prefixing, err);
}

cz_status cz_splitters_add_bert(cz_splitters *splitters, cz_error *err)
{
    return add_rule(splitters, CZ_SPLIT_BERT, NULL, err);
}

/* These leave no text between two matches. */
static bool is_known(const char *regex)
{
    static const char *const known[] = {GPT2_WORDS, QWEN2_WORDS, LLAMA3_WORDS, MISTRAL_WORDS,
                                        O200K_WORDS};
    for (size_t i = 0; i < CZ_LENGTH(known); i++) {
        if (strcmp(regex, known[i]) == 0)
            return true;
    }
    return false;
}

static cz_status read_split(cz_splitters *splitters, const cJSON *component, cz_error *err)
{
    const char *behavior = cz_string_at(component, "behavior", "none");
    const bool inverts = cz_flag_at(component, "invert", false);
    const cJSON *pattern = cz_json_get(component, "pattern");
    const char *regex = cz_string_at(pattern, "Regex", NULL);
    const char *literal = cz_string_at(pattern, "String", "");
    const bool isolates = strcmp(behavior, "Isolated") == 0; /* "invert" then changes nothing. */
    const bool removes_gaps = strcmp(behavior, "Removed") == 0 && inverts;
    if (regex && is_known(regex) && (isolates || removes_gaps))
        return add_rule(splitters, CZ_SPLIT_WORDS, regex, err);
    if (strcmp(behavior, "MergedWithPrevious") == 0 && !inverts && strcmp(literal, " ") == 0)
        return add_rule(splitters, CZ_SPLIT_AFTER_SPACES, NULL, err);
    if (!isolates)
        return cz_refuse_in_tokenizer("in this Split, the behavior", behavior, err);
    return add(splitters, (cz_splitter){.rule = CZ_SPLIT_MATCHES}, regex ? regex : literal, !regex,
               err);
}

static cz_status read_metaspace(cz_splitters *splitters, const cJSON *component, cz_error *err)
{
    static const char *const schemes[] = {"never", "first", "always"}; /* As in cz_prefixing. */
    const char *sign = cz_string_at(component, "replacement", "");
    if (strlen(sign) != cz_character_nbytes(*sign))
        return cz_fail(err, CZ_ERR_FORMAT,
                       "the replacement of Metaspace, \"%s\", is not one character; save the "
                       "tokenizer again",
                       sign);
    const char *scheme = cz_flag_at(component, "add_prefix_space", true)
                             ? cz_string_at(component, "prepend_scheme", "always")
                             : "never";
    for (size_t i = 0; i < CZ_LENGTH(schemes); i++) {
        if (strcmp(scheme, schemes[i]) == 0)
            return add_metaspace(splitters, cz_character_at(sign),
                                 cz_flag_at(component, "split", true), (cz_prefixing)i, err);
    }
    return cz_refuse_in_tokenizer("the prepend_scheme", scheme, err);
}

cz_status cz_splitters_read(cz_splitters *splitters, const cJSON *component, const cJSON *config,
                            cz_error *err)
{
    if (!cz_is_set(component))
        return CZ_OK;
    if (splitters->is_byte_level) /* It would see the spellings of bytes instead of text. */
        return cz_refuse_in_tokenizer("after ByteLevel, the pre-tokenizer", cz_type_of(component),
                                      err);
    if (cz_has_type(component, "ByteLevel")) {
        const bool adds_prefix = cz_flag_at(component, "add_prefix_space", false);
        return add_byte_level(splitters, cz_flag_at(component, "use_regex", true),
                              cz_flag_at(config, "add_prefix_space", adds_prefix), err);
    }
    if (cz_has_type(component, "Digits"))
        return add_rule(splitters, CZ_SPLIT_NUMBERS,
                        cz_flag_at(component, "individual_digits", false) ? DIGIT : DIGIT "++",
                        err);
    if (cz_has_type(component, "Split"))
        return read_split(splitters, component, err);
    if (cz_has_type(component, "Metaspace"))
        return read_metaspace(splitters, component, err);
    if (cz_has_type(component, "BertPreTokenizer"))
        return cz_splitters_add_bert(splitters, err);
    if (!cz_has_type(component, "Sequence"))
        return cz_refuse_in_tokenizer("the pre-tokenizer", cz_type_of(component), err);
    for (const cJSON *one = cz_first_member(component, "pretokenizers"); one; one = one->next)
        CZ_TRY(cz_splitters_read(splitters, one, NULL, err));
    return CZ_OK;
}

cz_prefixing cz_splitters_prefixing(const cz_splitters *splitters)
{
    cz_prefixing most = CZ_PREFIX_NEVER;
    for (size_t i = 0; i < splitters->count; i++) {
        if (splitters->items[i].prefixing > most)
            most = splitters->items[i].prefixing;
    }
    return most;
}

void cz_split_scratch_clear(cz_split_scratch *scratch)
{
    cz_match_free(scratch->match);
    for (size_t i = 0; i < CZ_MAX_SPLITTERS; i++)
        free(scratch->texts[i].data);
    *scratch = (cz_split_scratch){0};
}

static cz_status mark_spaces(const cz_splitter *splitter, cz_text_view *view, cz_string *out,
                             cz_error *err)
{
    const cz_spelling *sign = &splitter->space_sign;
    const bool wants_prefix =
        (splitter->prefixing == CZ_PREFIX_FIRST && view->start == CZ_AT_START) ||
        (splitter->prefixing == CZ_PREFIX_ALWAYS && view->start != CZ_AFTER_CUT);
    const bool gets_prefix = wants_prefix && view->data[0] != ' ' &&
                             cz_character_at(view->data) != cz_character_at(sign->bytes);
    if (!gets_prefix && (sign->nbytes == 0 || sign->bytes[0] == ' '))
        return CZ_OK;
    out->length = 0;
    CZ_TRY(cz_string_append(out, sign->bytes, gets_prefix ? sign->nbytes : 0, err));
    CZ_TRY(cz_append_replaced(out, view->data, view->nbytes, " ", sign->bytes, err));
    view->data = out->data;
    view->nbytes = out->length;
    return CZ_OK;
}

static cz_status split_before(int32_t sign, cz_text_view view, cz_text_visitor *visit,
                              void *context, cz_error *err)
{
    size_t done = 0;
    for (size_t i = 0; i < view.nbytes; i += cz_character_nbytes(view.data[i])) {
        if (i > done && cz_character_at(view.data + i) == sign) {
            CZ_TRY(visit(context, cz_text_subview(view, done, i), err));
            done = i;
        }
    }
    return visit(context, cz_text_subview(view, done, view.nbytes), err);
}

static cz_status split_after_spaces(cz_text_view view, cz_text_visitor *visit, void *context,
                                    cz_error *err)
{
    for (size_t done = 0, end; done < view.nbytes; done = end) {
        const char *space = memchr(view.data + done, ' ', view.nbytes - done);
        end = space ? (size_t)(space - view.data) + 1 : view.nbytes;
        CZ_TRY(visit(context, cz_text_subview(view, done, end), err));
    }
    return CZ_OK;
}

/* Drops spaces, and sets each punctuation mark apart. */
static cz_status split_as_bert(cz_text_view view, cz_text_visitor *visit, void *context,
                               cz_error *err)
{
    size_t done = 0;
    for (size_t i = 0; i < view.nbytes; i += cz_character_nbytes(view.data[i])) {
        const int32_t c = cz_character_at(view.data + i);
        const bool is_space = cz_is_space(c);
        if (!is_space && !cz_bert_is_punctuation(c))
            continue;
        if (i > done)
            CZ_TRY(visit(context, cz_text_subview(view, done, i), err));
        done = i + cz_character_nbytes(view.data[i]);
        if (!is_space)
            CZ_TRY(visit(context, cz_text_subview(view, i, done), err));
    }
    return done < view.nbytes ? visit(context, cz_text_subview(view, done, view.nbytes), err)
                              : CZ_OK;
}

/* What is left to do with a text: the splitters from `next` on, and then `visit`. */
typedef struct splitter_chain {
    const cz_splitters *splitters;
    cz_split_scratch *scratch;
    size_t next;
    cz_text_visitor *visit;
    void *context;
} splitter_chain;

static cz_status run_splitter(void *context, cz_text_view view, cz_error *err)
{
    const splitter_chain *p = context;
    if (p->next == p->splitters->count)
        return p->visit(p->context, view, err);
    const cz_splitter *splitter = &p->splitters->items[p->next];
    splitter_chain onward = *p;
    onward.next++;
    CZ_TRY(mark_spaces(splitter, &view, &p->scratch->texts[p->next], err));
    if (splitter->rule == CZ_SPLIT_NOWHERE)
        return run_splitter(&onward, view, err);
    /* A text is only cut where the first splitter of words would end one. */
    if (view.start == CZ_AFTER_CUT && splitter->rule != CZ_SPLIT_NUMBERS &&
        splitter->rule != CZ_SPLIT_AFTER_SPACES)
        view.start = CZ_AFTER_BREAK;
    if (splitter->regex)
        return cz_regex_split(splitter->regex, &p->scratch->match, view, run_splitter, &onward,
                              err);
    if (splitter->rule == CZ_SPLIT_AFTER_SPACES)
        return split_after_spaces(view, run_splitter, &onward, err);
    if (splitter->rule == CZ_SPLIT_BERT)
        return split_as_bert(view, run_splitter, &onward, err);
    return split_before(cz_character_at(splitter->space_sign.bytes), view, run_splitter, &onward,
                        err);
}

cz_status cz_split(const cz_splitters *splitters, cz_split_scratch *scratch, cz_text_view view,
                   cz_text_visitor *visit, void *context, cz_error *err)
{
    splitter_chain start = {splitters, scratch, 0, visit, context};
    return run_splitter(&start, view, err);
}

/* The known regexes never look behind, and look ahead only from a space. A run of signs may go on
 * into line ends, and a word into a contraction. Beyond the first plane, PCRE2 may not know a
 * letter that utf8proc knows. */
static bool ends_word(cz_seam seam)
{
    const bool is_alphanumeric =
        seam.before <= 0xffff && (cz_is_letter(seam.before) || cz_is_number(seam.before));
    const bool is_sign = cz_is_punctuation(seam.after) && seam.after != '\'';
    return seam.after == ' ' || (is_alphanumeric && (cz_is_space(seam.after) || is_sign));
}

static cz_seam_fate fate_in(const cz_splitter *splitter, cz_seam seam)
{
    bool parts = false;
    switch (splitter->rule) {
    case CZ_SPLIT_NOWHERE:
        return CZ_SEAM_WITHIN_WORD;
    case CZ_SPLIT_NUMBERS:
        if (cz_is_number(seam.before) || cz_is_number(seam.after))
            break;
        return CZ_SEAM_WITHIN_WORD;
    case CZ_SPLIT_AFTER_SPACES:
        return seam.before == ' ' ? CZ_SEAM_UNSURE : CZ_SEAM_WITHIN_WORD;
    case CZ_SPLIT_WORDS:
        parts = ends_word(seam);
        break;
    case CZ_SPLIT_AT_SPACE_SIGNS:
        parts = seam.after == cz_character_at(splitter->space_sign.bytes);
        break;
    case CZ_SPLIT_BERT:
        parts = cz_is_space(seam.after) || cz_bert_is_punctuation(seam.after);
        break;
    case CZ_SPLIT_MATCHES:
        break;
    }
    return parts ? CZ_SEAM_BETWEEN_WORDS : CZ_SEAM_UNSURE;
}

cz_seam_fate cz_split_seam(const cz_splitters *splitters, cz_seam *seam)
{
    cz_seam_fate fate = CZ_SEAM_WITHIN_WORD;
    for (size_t i = 0; i < splitters->count && fate == CZ_SEAM_WITHIN_WORD; i++) {
        const cz_splitter *splitter = &splitters->items[i];
        if (seam->after == ' ' && splitter->space_sign.nbytes > 0)
            seam->after = cz_character_at(splitter->space_sign.bytes);
        fate = fate_in(splitter, *seam);
    }
    return fate;
}
