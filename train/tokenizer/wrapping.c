#include "train/tokenizer/wrapping.h"

#include <assert.h>

#include "core/memory.h"
#include "core/numbers.h"
#include "train/tokenizer/components.h"

#define MAX_TYPE_ID 255

static void add_part(cz_template *template, int32_t id, int32_t type)
{
    assert(template->n_parts < CZ_MAX_TEMPLATE_PARTS);
    if (id != CZ_NO_TOKEN)
        template->parts[template->n_parts++] = (struct cz_template_part){id, type};
}

static void add_text(cz_template *template, int32_t before, int32_t text, int32_t after,
                     int32_t type)
{
    add_part(template, before, type);
    add_part(template, text, type);
    add_part(template, after, type);
}

static void start_templates(cz_wrapping *wrapping, int32_t before, int32_t after)
{
    wrapping->single.n_parts = 0;
    add_text(&wrapping->single, before, CZ_FIRST_TEXT, after, 0);
    wrapping->pair = wrapping->single;
}

void cz_wrapping_plain(cz_wrapping *wrapping, int32_t begin_id, int32_t end_id)
{
    start_templates(wrapping, begin_id, end_id);
    add_text(&wrapping->pair, begin_id, CZ_SECOND_TEXT, end_id, 1);
}

void cz_wrapping_bert(cz_wrapping *wrapping, int32_t cls_id, int32_t sep_id)
{
    start_templates(wrapping, cls_id, sep_id);
    add_text(&wrapping->pair, CZ_NO_TOKEN, CZ_SECOND_TEXT, sep_id, 1);
}

void cz_wrapping_roberta(cz_wrapping *wrapping, int32_t cls_id, int32_t sep_id)
{
    start_templates(wrapping, cls_id, sep_id);
    add_text(&wrapping->pair, sep_id, CZ_SECOND_TEXT, sep_id, 0);
}

static cz_status malformed(const char *fault, cz_error *err)
{
    return cz_fail(err, CZ_ERR_FORMAT, "the post-processor %s; save the tokenizer again", fault);
}

static cz_status read_id(const cJSON *value, size_t n_ids, int32_t *id, cz_error *err)
{
    size_t number;
    if (!cz_json_size(value, &number) || number >= n_ids)
        return malformed("adds a token whose id is not in the vocabulary", err);
    *id = (int32_t)number;
    return CZ_OK;
}

static cz_status add_read_part(cz_template *template, int32_t id, const cJSON *part, cz_error *err)
{
    size_t type;
    if (!cz_json_size(cz_json_get(part, "type_id"), &type) || type > MAX_TYPE_ID)
        return malformed("has a type_id that is not from 0 to 255", err);
    if (template->n_parts == CZ_MAX_TEMPLATE_PARTS)
        return cz_refuse_in_tokenizer("a template of more than 32 parts in", "post_processor", err);
    add_part(template, id, (int32_t)type);
    return CZ_OK;
}

static cz_status read_special_part(cz_template *template, const cJSON *part, const cJSON *component,
                                   size_t n_ids, cz_error *err)
{
    const char *name = cz_string_at(part, "id", "");
    const cJSON *ids =
        cz_json_get(cz_json_get(cz_json_get(component, "special_tokens"), name), "ids");
    if (!cJSON_IsArray(ids))
        return malformed("uses a token that its special_tokens lack", err);
    for (const cJSON *value = ids->child; value; value = value->next) {
        int32_t id;
        CZ_TRY(read_id(value, n_ids, &id, err));
        CZ_TRY(add_read_part(template, id, part, err));
    }
    return CZ_OK;
}

static cz_status read_template(cz_template *template, const cJSON *component, bool is_pair,
                               size_t n_ids, cz_error *err)
{
    const char *key = is_pair ? "pair" : "single";
    size_t n_uses[2] = {0, 0};
    template->n_parts = 0;
    for (const cJSON *part = cz_first_member(component, key); part; part = part->next) {
        const cJSON *text = cz_json_get(part, "Sequence");
        if (text) {
            const bool is_second = strcmp(cz_string_at(text, "id", ""), "B") == 0;
            n_uses[is_second]++;
            CZ_TRY(add_read_part(template, is_second ? CZ_SECOND_TEXT : CZ_FIRST_TEXT, text, err));
        } else {
            CZ_TRY(read_special_part(template, cz_json_get(part, "SpecialToken"), component, n_ids,
                                     err));
        }
    }
    if (n_uses[0] != 1 || n_uses[1] != is_pair)
        return cz_refuse_in_tokenizer("leaving out or repeating a text in the template", key, err);
    return CZ_OK;
}

static cz_status read_component(cz_wrapping *wrapping, const cJSON *component, size_t n_ids,
                                bool *has_template, cz_error *err)
{
    if (cz_has_type(component, "ByteLevel")) /* It changes only offsets. */
        return CZ_OK;
    if (cz_has_type(component, "Sequence")) {
        for (const cJSON *one = cz_first_member(component, "processors"); one; one = one->next)
            CZ_TRY(read_component(wrapping, one, n_ids, has_template, err));
        return CZ_OK;
    }
    if (*has_template)
        return cz_refuse_in_tokenizer("a second post-processor", cz_type_of(component), err);
    *has_template = true;
    if (cz_has_type(component, "TemplateProcessing")) {
        CZ_TRY(read_template(&wrapping->single, component, false, n_ids, err));
        return read_template(&wrapping->pair, component, true, n_ids, err);
    }
    const bool is_bert = cz_has_type(component, "BertProcessing");
    if (!is_bert && !cz_has_type(component, "RobertaProcessing"))
        return cz_refuse_in_tokenizer("the post-processor", cz_type_of(component), err);
    int32_t cls_id;
    int32_t sep_id;
    CZ_TRY(read_id(cJSON_GetArrayItem(cz_json_get(component, "cls"), 1), n_ids, &cls_id, err));
    CZ_TRY(read_id(cJSON_GetArrayItem(cz_json_get(component, "sep"), 1), n_ids, &sep_id, err));
    (is_bert ? cz_wrapping_bert : cz_wrapping_roberta)(wrapping, cls_id, sep_id);
    return CZ_OK;
}

cz_status cz_wrapping_read(cz_wrapping *wrapping, const cJSON *component, size_t n_ids,
                           cz_error *err)
{
    bool has_template = false;
    cz_wrapping_plain(wrapping, CZ_NO_TOKEN, CZ_NO_TOKEN);
    return read_component(wrapping, component, n_ids, &has_template, err);
}

size_t cz_tokenizer_n_wrapping(const cz_tokenizer *tokenizer, bool is_pair)
{
    const cz_wrapping *wrapping = &tokenizer->wrapping;
    return is_pair ? wrapping->pair.n_parts - 2 : wrapping->single.n_parts - 1;
}

/* The shorter text keeps up to half of the room. Of two equal ones, that is the first. */
static void divide_room(size_t counts[2], size_t room)
{
    const size_t shorter = counts[0] > counts[1];
    counts[shorter] = cz_min(counts[shorter], room / 2);
    counts[1 - shorter] = room - counts[shorter];
}

static cz_status append_typed(cz_wrapped *out, const int32_t *ids, size_t count, int32_t type,
                              cz_error *err)
{
    CZ_TRY(cz_token_list_append(&out->tokens, ids, count, err));
    CZ_TRY(CZ_RESERVE(out->types.ids, out->types.capacity, out->tokens.count, err));
    while (out->types.count < out->tokens.count)
        out->types.ids[out->types.count++] = type;
    return CZ_OK;
}

cz_status cz_tokenizer_wrap(const cz_tokenizer *tokenizer, const cz_token_list *first,
                            const cz_token_list *second, size_t max_tokens, cz_wrapped *out,
                            cz_error *err)
{
    const size_t n_wrapping = cz_tokenizer_n_wrapping(tokenizer, second != NULL);
    if (max_tokens <= n_wrapping)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "a row of %zu tokens has no room for text beside the tokenizer's %zu "
                       "special tokens; raise --max_seq_length",
                       max_tokens, n_wrapping);
    const cz_token_list none = {0};
    const cz_token_list *texts[2] = {first, second ? second : &none};
    size_t counts[2] = {texts[0]->count, texts[1]->count};
    out->tokens.count = 0;
    out->types.count = 0;
    out->was_cut = counts[0] + counts[1] > max_tokens - n_wrapping;
    if (out->was_cut)
        divide_room(counts, max_tokens - n_wrapping);

    const cz_wrapping *wrapping = &tokenizer->wrapping;
    const cz_template *template = second ? &wrapping->pair : &wrapping->single;
    for (size_t i = 0; i < template->n_parts; i++) {
        const struct cz_template_part *part = &template->parts[i];
        const size_t which = part->id == CZ_SECOND_TEXT;
        if (part->id >= 0) {
            CZ_TRY(append_typed(out, &part->id, 1, part->type, err));
        } else if (counts[which] > 0) {
            const size_t start = wrapping->cuts_left ? texts[which]->count - counts[which] : 0;
            CZ_TRY(append_typed(out, texts[which]->ids + start, counts[which], part->type, err));
        }
    }
    return CZ_OK;
}
