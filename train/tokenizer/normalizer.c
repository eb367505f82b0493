#include "train/tokenizer/normalizer.h"

#include "core/numbers.h"
#include "train/tokenizer/definition.h"

#define MAX_REPLACEMENT_GROWTH 16

static cz_status add_edit(cz_normalizer *normalizer, cz_normalizer_edit edit, cz_error *err)
{
    if (normalizer->n_edits == CZ_MAX_NORMALIZER_EDITS)
        return cz_refuse_in_tokenizer("more than 16 operations in the", "normalizer", err);
    normalizer->edits[normalizer->n_edits++] = edit;
    size_t growth = 1;
    for (size_t i = 0; i < normalizer->n_edits; i++) {
        const cz_normalizer_edit *one = &normalizer->edits[i];
        if (one->kind == CZ_EDIT_REPLACE)
            growth *= cz_max(1, cz_divide_up(strlen(one->content), strlen(one->pattern)));
    }
    if (growth > MAX_REPLACEMENT_GROWTH)
        return cz_refuse_in_tokenizer("growing a text more than 16 times with", "Replace", err);
    return CZ_OK;
}

static cz_status add_if(cz_normalizer *normalizer, bool is_wanted, enum cz_edit_kind kind,
                        cz_error *err)
{
    return is_wanted ? add_edit(normalizer, (cz_normalizer_edit){.kind = kind}, err) : CZ_OK;
}

cz_status cz_normalizer_add_form(cz_normalizer *normalizer, cz_normal_form form, cz_error *err)
{
    return add_edit(normalizer, (cz_normalizer_edit){.kind = CZ_EDIT_FORM, .form = form}, err);
}

cz_status cz_normalizer_add_bert(cz_normalizer *normalizer, const cJSON *component,
                                 const cJSON *config, cz_error *err)
{
    const bool lowers =
        cz_flag_at(config, "do_lower_case", cz_flag_at(component, "lowercase", true));
    const bool strips = cz_flag_at(cz_json_get(config, "strip_accents") ? config : component,
                                   "strip_accents", lowers);
    const bool spaces = cz_flag_at(config, "tokenize_chinese_chars",
                                   cz_flag_at(component, "handle_chinese_chars", true));
    CZ_TRY(add_if(normalizer, cz_flag_at(component, "clean_text", true), CZ_EDIT_CLEAN, err));
    CZ_TRY(add_if(normalizer, spaces, CZ_EDIT_SPACE_CHINESE, err));
    if (strips)
        CZ_TRY(cz_normalizer_add_form(normalizer, (cz_normal_form){.composed = false}, err));
    CZ_TRY(add_if(normalizer, strips, CZ_EDIT_STRIP_ACCENTS, err));
    return add_if(normalizer, lowers, CZ_EDIT_LOWERCASE, err);
}

static cz_status add_text_edit(cz_normalizer *normalizer, enum cz_edit_kind kind,
                               const char *pattern, const char *content, cz_error *err)
{
    cz_normalizer_edit edit = {.kind = kind};
    if (!content)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "a normalizer lacks the text to put in; save the tokenizer again");
    if (strlen(pattern) >= sizeof edit.pattern || strlen(content) >= sizeof edit.content)
        return cz_refuse_in_tokenizer("a text of more than 31 bytes in the", "normalizer", err);
    memcpy(edit.pattern, pattern, strlen(pattern) + 1);
    memcpy(edit.content, content, strlen(content) + 1);
    return add_edit(normalizer, edit, err);
}

cz_status cz_normalizer_read(cz_normalizer *normalizer, const cJSON *component, const cJSON *config,
                             cz_error *err)
{
    static const char *const forms[] = {"NFD", "NFC", "NFKD", "NFKC"};
    if (!cz_is_set(component))
        return CZ_OK;
    for (size_t i = 0; i < CZ_LENGTH(forms); i++) {
        if (cz_has_type(component, forms[i]))
            return cz_normalizer_add_form(normalizer, (cz_normal_form){i >= 2, i % 2 == 1}, err);
    }
    if (cz_has_type(component, "BertNormalizer"))
        return cz_normalizer_add_bert(normalizer, component, config, err);
    if (cz_has_type(component, "Lowercase"))
        return add_if(normalizer, true, CZ_EDIT_LOWERCASE, err);
    if (cz_has_type(component, "Prepend"))
        return add_text_edit(normalizer, CZ_EDIT_PREPEND, "",
                             cz_string_at(component, "prepend", NULL), err);
    if (cz_has_type(component, "Replace")) {
        const char *pattern = cz_string_at(cz_json_get(component, "pattern"), "String", "");
        if (!*pattern)
            return cz_refuse_in_tokenizer("a Regex or an empty pattern in", "Replace", err);
        return add_text_edit(normalizer, CZ_EDIT_REPLACE, pattern,
                             cz_string_at(component, "content", NULL), err);
    }
    if (!cz_has_type(component, "Sequence"))
        return cz_refuse_in_tokenizer("the normalizer", cz_type_of(component), err);
    for (const cJSON *one = cz_first_member(component, "normalizers"); one; one = one->next)
        CZ_TRY(cz_normalizer_read(normalizer, one, NULL, err));
    return CZ_OK;
}

cz_status cz_normalizer_lower_first(cz_normalizer *normalizer, cz_error *err)
{
    const cz_normalizer_edit lowering = {.kind = CZ_EDIT_LOWERCASE};
    CZ_TRY(add_edit(normalizer, lowering, err));
    memmove(normalizer->edits + 1, normalizer->edits, (normalizer->n_edits - 1) * sizeof lowering);
    normalizer->edits[0] = lowering;
    return CZ_OK;
}

bool cz_normalizer_adds_prefix(const cz_normalizer *normalizer)
{
    for (size_t i = 0; i < normalizer->n_edits; i++) {
        if (normalizer->edits[i].kind == CZ_EDIT_PREPEND)
            return true;
    }
    return false;
}

static bool may_change(enum cz_edit_kind kind, int32_t c)
{
    switch (kind) {
    case CZ_EDIT_CLEAN:
        return (c < ' ' || c > '~') && (cz_bert_is_control(c) || cz_is_space(c));
    case CZ_EDIT_SPACE_CHINESE:
        return c > '~' && cz_bert_is_chinese(c);
    case CZ_EDIT_STRIP_ACCENTS:
        return c > '~' && cz_bert_is_accent(c);
    default:
        return c > '~' || (c >= 'A' && c <= 'Z');
    }
}

static cz_status append_changed(enum cz_edit_kind kind, int32_t c, cz_string *out, cz_error *err)
{
    switch (kind) {
    case CZ_EDIT_CLEAN:
        return cz_bert_is_control(c) ? CZ_OK : cz_string_append(out, " ", 1, err);
    case CZ_EDIT_SPACE_CHINESE:
        CZ_TRY(cz_string_append(out, " ", 1, err));
        CZ_TRY(cz_append_character(out, c, err));
        return cz_string_append(out, " ", 1, err);
    case CZ_EDIT_STRIP_ACCENTS:
        return CZ_OK;
    default:
        return cz_append_lowercase(out, c, err);
    }
}

static cz_status map_characters(enum cz_edit_kind kind, cz_text_view view, cz_string *out,
                                cz_error *err)
{
    size_t done = 0;
    for (size_t i = 0; i < view.nbytes; i += cz_character_nbytes(view.data[i])) {
        const int32_t c = cz_character_at(view.data + i);
        if (!may_change(kind, c))
            continue;
        CZ_TRY(cz_string_append(out, view.data + done, i - done, err));
        CZ_TRY(append_changed(kind, c, out, err));
        done = i + cz_character_nbytes(view.data[i]);
    }
    return cz_string_append(out, view.data + done, view.nbytes - done, err);
}

static cz_status run_edit(const cz_normalizer_edit *edit, cz_text_view view, cz_string *out,
                          cz_error *err)
{
    out->length = 0;
    switch (edit->kind) {
    case CZ_EDIT_FORM:
        return cz_append_normal_form(out, view.data, view.nbytes, edit->form, err);
    case CZ_EDIT_PREPEND:
        if (view.start != CZ_AFTER_CUT)
            CZ_TRY(cz_string_append(out, edit->content, strlen(edit->content), err));
        return cz_string_append(out, view.data, view.nbytes, err);
    case CZ_EDIT_REPLACE:
        return cz_append_replaced(out, view.data, view.nbytes, edit->pattern, edit->content, err);
    default:
        return map_characters(edit->kind, view, out, err);
    }
}

cz_status cz_normalize(const cz_normalizer *normalizer, cz_string buffers[2], cz_text_view *view,
                       cz_error *err)
{
    for (size_t i = 0; i < normalizer->n_edits && view->nbytes > 0; i++) {
        cz_string *out = &buffers[i % 2];
        CZ_TRY(run_edit(&normalizer->edits[i], *view, out, err));
        view->data = out->data;
        view->nbytes = out->length;
    }
    return CZ_OK;
}

static bool is_plain_seam(cz_seam seam)
{
    const int32_t c = seam.after;
    return (cz_is_space(c) || c == CZ_SPACE_SIGN || cz_is_punctuation(c)) &&
           cz_is_solid(seam.before);
}

static cz_status run_on_character(const cz_normalizer_edit *edit, int32_t character, cz_string *out,
                                  cz_error *err)
{
    const cz_spelling spelling = cz_spell(character);
    return run_edit(edit, (cz_text_view){spelling.bytes, spelling.nbytes, CZ_AFTER_CUT}, out, err);
}

cz_status cz_normalize_seam(const cz_normalizer *normalizer, cz_string buffers[2], cz_seam *seam,
                            bool *holds, cz_error *err)
{
    *holds = false;
    for (size_t i = 0; i < normalizer->n_edits; i++) {
        const cz_normalizer_edit *edit = &normalizer->edits[i];
        if (!is_plain_seam(*seam) || strlen(edit->pattern) > cz_character_nbytes(edit->pattern[0]))
            return CZ_OK;
        CZ_TRY(run_on_character(edit, seam->before, &buffers[0], err));
        CZ_TRY(run_on_character(edit, seam->after, &buffers[1], err));
        if (buffers[0].length == 0 || buffers[1].length == 0)
            return CZ_OK;
        const char *before = buffers[0].data;
        seam->before = cz_character_at(before + cz_previous_offset(before, buffers[0].length));
        seam->after = cz_character_at(buffers[1].data);
    }
    *holds = is_plain_seam(*seam);
    return CZ_OK;
}
