#include "ckpt/hf/conversions.h"

#include "ckpt/formats/native/attachments.h"
#include "ckpt/hf/names.h"
#include "ckpt/hf/record.h"
#include "ckpt/table/regroup.h"
#include "ckpt/table/view.h"
#include "core/dtype.h"
#include "core/json.h"
#include "core/memory.h"

#define RECORD_FILE "conversions.json"

/* The table may be of a model with a head where the record is of the bare one, or the reverse. */
typedef enum prefixing {
    PREFIX_KEPT,
    PREFIX_ADDED,
    PREFIX_DROPPED,
    N_PREFIXINGS,
} prefixing;

/* What becomes of an entry of the source. */
typedef struct fate {
    char *new_name;
    bool is_regrouped;
} fate;

typedef struct conversion {
    const cz_ckpt *ckpt;
    cz_table *source;
    const char *prefix;
    fate *fates;
    bool changes;
    cz_regrouping *regrouping;
    cz_table *regrouped;
} conversion;

/* A group of the record, as it applies to the source. */
typedef struct group {
    const cJSON *from;
    const cJSON *to;
    const cz_entry **inputs;
    size_t n_inputs;
    cz_entry *outputs;
    size_t n_outputs;
    cz_names output_names;
} group;

static cz_status damaged(const cz_ckpt *ckpt, cz_error *err)
{
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s/" RECORD_FILE " is no list of tensors' names" CZ_RESTORE_HINT,
                   ckpt->files_dir);
}

static fate *fate_of(const conversion *c, const cz_entry *entry)
{
    return &c->fates[cz_table_index(c->source, entry)];
}

/* Empty if the name cannot be changed so. */
static cz_name spell(const conversion *c, prefixing how, const char *name)
{
    const char *bare = cz_name_strip(name, c->prefix);
    if (how == PREFIX_KEPT)
        return cz_name_of("%s", name);
    if (how == PREFIX_ADDED)
        return bare == name ? cz_name_of("%s%s", c->prefix, name) : (cz_name){""};
    return cz_name_of("%s", bare == name ? "" : bare);
}

/* Whether the source has all inputs, still unused, and no output. */
static bool find_inputs(const conversion *c, prefixing how, group *g)
{
    const cz_entry **input = g->inputs;
    for (const cJSON *member = g->from->child; member; member = member->next, input++) {
        *input = cz_table_find(c->source, spell(c, how, member->string).text, CZ_ROLE_WEIGHT);
        if (!*input || fate_of(c, *input)->new_name || fate_of(c, *input)->is_regrouped)
            return false;
    }
    for (const cJSON *member = g->to->child; member; member = member->next) {
        const cz_name name = spell(c, how, member->string);
        if (!*name.text || cz_table_find(c->source, name.text, CZ_ROLE_WEIGHT))
            return false;
    }
    return true;
}

static cz_status read_outputs(const conversion *c, prefixing how, group *g, cz_error *err)
{
    size_t i = 0;
    for (const cJSON *member = g->to->child; member; member = member->next, i++) {
        if (!cz_json_shape(member, &g->outputs[i].shape))
            return damaged(c->ckpt, err);
        CZ_TRY(cz_names_add(&g->output_names, spell(c, how, member->string).text, err));
        g->outputs[i].name = g->output_names.names[i];
    }
    return CZ_OK;
}

/* Whether the inputs have the recorded shapes, and all else that a regrouping needs. */
static bool can_regroup(const group *g)
{
    size_t numel = 0;
    const cz_entry *const *input = g->inputs;
    for (const cJSON *member = g->from->child; member; member = member->next, input++) {
        cz_shape shape;
        if (!cz_json_shape(member, &shape) || !cz_shape_equal(&shape, &(*input)->shape))
            return false;
        if ((*input)->tied_to || (*input)->dtype != g->inputs[0]->dtype)
            return false;
        if (cz_shape_numel(&shape) == 0)
            return false;
        numel += cz_shape_numel(&shape);
    }
    for (size_t i = 0; i < g->n_outputs; i++) {
        const size_t taken = cz_shape_numel(&g->outputs[i].shape);
        if (taken == 0 || taken > numel)
            return false;
        numel -= taken;
    }
    return numel == 0;
}

static cz_status apply(conversion *c, const group *g, cz_error *err)
{
    cz_shape shape;
    const bool is_renaming = g->n_inputs == 1 && g->n_outputs == 1 &&
                             cz_json_shape(g->from->child, &shape) &&
                             cz_shape_equal(&shape, &g->outputs[0].shape);
    /* A renamed tensor keeps its own shape, since the training may have resized it. */
    if (is_renaming) {
        c->changes = true;
        return cz_format(&fate_of(c, g->inputs[0])->new_name, err, "%s", g->outputs[0].name);
    }
    if (!can_regroup(g))
        return CZ_OK;
    c->changes = true;
    for (size_t i = 0; i < g->n_inputs; i++) {
        if (fate_of(c, g->inputs[i])->is_regrouped)
            return damaged(c->ckpt, err);
        fate_of(c, g->inputs[i])->is_regrouped = true;
    }
    return cz_regrouping_add(c->regrouping, g->inputs, g->outputs, g->n_outputs, err);
}

static cz_status convert_group(conversion *c, const cJSON *from, const cJSON *to, cz_error *err)
{
    if (!cJSON_IsObject(from) || !cJSON_IsObject(to) || !from->child || !to->child)
        return damaged(c->ckpt, err);
    group g = {
        .from = from,
        .to = to,
        .n_inputs = (size_t)cJSON_GetArraySize(from),
        .n_outputs = (size_t)cJSON_GetArraySize(to),
    };
    prefixing how = PREFIX_KEPT;
    cz_status status;

    CZ_TRY_CLEANUP(CZ_NEW(g.inputs, g.n_inputs, err));
    CZ_TRY_CLEANUP(CZ_NEW(g.outputs, g.n_outputs, err));
    while (how < N_PREFIXINGS && !find_inputs(c, how, &g))
        how++;
    if (how < N_PREFIXINGS) {
        CZ_TRY_CLEANUP(read_outputs(c, how, &g, err));
        status = apply(c, &g, err);
    }

cleanup:
    cz_names_clear(&g.output_names);
    free(g.outputs);
    free(g.inputs);
    return status;
}

static cz_status show(conversion *c, cz_table **table, bool *is_borrowed, cz_error *err)
{
    cz_view *view = NULL;
    cz_table *shown = NULL;
    const bool owns = !*is_borrowed;
    CZ_TRY(cz_view_create(cz_table_name(c->source), &view, &shown, err));
    *table = shown;
    *is_borrowed = false;
    CZ_TRY(cz_view_attach(view, c->source, owns, err));
    for (size_t i = 0; i < cz_table_n_entries(c->source); i++) {
        const cz_entry *entry = cz_table_entry(c->source, i);
        const char *name = c->fates[i].new_name ? c->fates[i].new_name : entry->name;
        if (entry->role == CZ_ROLE_WEIGHT && !c->fates[i].is_regrouped)
            CZ_TRY(cz_view_show(view, entry, name, NULL, err));
    }
    cz_table *regrouped = c->regrouped;
    c->regrouped = NULL;
    CZ_TRY(cz_view_attach(view, regrouped, true, err));
    for (size_t i = 0; i < cz_table_n_entries(regrouped); i++) {
        const cz_entry *entry = cz_table_entry(regrouped, i);
        CZ_TRY(cz_view_show(view, entry, entry->name, NULL, err));
    }
    return CZ_OK;
}

static cz_status convert(const cz_ckpt *ckpt, const cJSON *record, cz_naming naming,
                         cz_table **table, bool *is_borrowed, cz_error *err)
{
    const char *from = naming == CZ_NAMING_MODEL ? "stored" : "model";
    const char *to = naming == CZ_NAMING_MODEL ? "model" : "stored";
    const cJSON *groups = cz_json_get(record, "groups");
    const size_t n_entries = cz_table_n_entries(*table);
    conversion c = {.ckpt = ckpt, .source = *table};
    cz_status status;

    c.prefix = cJSON_GetStringValue(cz_json_get(record, "prefix"));
    if (!c.prefix || !cJSON_IsArray(groups))
        return damaged(ckpt, err);
    CZ_TRY(CZ_NEW(c.fates, n_entries, err));
    CZ_TRY_CLEANUP(cz_regrouping_create(c.source, &c.regrouping, &c.regrouped, err));
    for (const cJSON *each = groups->child; each; each = each->next)
        CZ_TRY_CLEANUP(convert_group(&c, cz_json_get(each, from), cz_json_get(each, to), err));
    if (c.changes)
        status = show(&c, table, is_borrowed, err);

cleanup:
    cz_table_close(c.regrouped);
    for (size_t i = 0; i < n_entries; i++)
        free(c.fates[i].new_name);
    free(c.fates);
    return status;
}

cz_status cz_convert_names(const cz_ckpt *ckpt, cz_naming naming, cz_table **table,
                           bool *is_borrowed, cz_error *err)
{
    cJSON *record = NULL;
    CZ_TRY(cz_record_load(ckpt, RECORD_FILE, &record, err));
    const cz_status status =
        record ? convert(ckpt, record, naming, table, is_borrowed, err) : CZ_OK;
    cJSON_Delete(record);
    return status;
}
