#include "ckpt/hf/lora/merge.h"

#include <string.h>

#include "ckpt/hf/base/rivals.h"
#include "ckpt/hf/base/vocabulary.h"
#include "ckpt/hf/lora/adapter_base.h"
#include "ckpt/hf/lora/alpha.h"
#include "ckpt/hf/lora/low_rank.h"
#include "ckpt/hf/lora/parameters.h"
#include "ckpt/hf/model_config.h"
#include "core/dtype.h"
#include "core/memory.h"

#define USUAL_HEAD "lm_head.weight"

/* A whole tensor of the adapter, which takes the place of the base's or is new. */
typedef struct replacement {
    char *name; /* In the model. */
    const cz_entry *entry;
    bool is_copy;
} replacement;

/* What the adapter does to an entry of the base. */
typedef struct base_change {
    const cz_entry *by_name;   /* This name gets other values. */
    const cz_entry *by_tensor; /* Of a first entry: so do all of the tensor's names. */
} base_change;

typedef struct lora_merge {
    const cz_ckpt *ckpt;
    cz_adapter *adapter;
    cz_table *trained; /* The adapter's table. */
    cz_assembly *out;
    cz_base base;
    cz_view *view;
    cz_table *weights;

    cz_lora_module *modules;
    size_t n_modules;
    replacement *replacements;
    size_t n_replacements;
    base_change *changes;
    /* A new head beside a base without a prefix loads only if the rest gets the prefix back. */
    bool keeps_model_names;
    cz_name parted_head;
    cz_low_rank_update *updates;
    size_t n_updates;
} lora_merge;

/* Reading the adapter's names. */

/* The name in the model that PEFT wraps, up to `length`. */
static cz_name unwrap(const char *saved_name, size_t length)
{
    return cz_adapter_unwrap(cz_name_of("%.*s", (int)length, saved_name).text);
}

static cz_name weight_name(const cz_lora_module *module)
{
    return cz_name_of("%s%s", module->name, module->is_of_parameter ? "" : ".weight");
}

static const cz_entry *sibling(const lora_merge *m, const char *name, size_t length,
                               const char *ending)
{
    return cz_table_find(m->trained, cz_name_of("%.*s%s", (int)length, name, ending).text,
                         CZ_ROLE_WEIGHT);
}

static bool are_factors(const cz_entry *a, const cz_entry *b)
{
    if (!b || a->shape.n_dims < 2 || b->shape.n_dims < 2)
        return false;
    const size_t rank = a->shape.dims[0];
    return rank <= CZ_MAX_LORA_RANK && cz_shape_numel(&a->shape) > 0 && b->shape.dims[0] > 0 &&
           b->shape.dims[1] == rank && cz_shape_numel(&b->shape) == b->shape.dims[0] * rank;
}

static cz_status add_module(lora_merge *m, const cz_entry *a, bool is_embedding, cz_error *err)
{
    const size_t length =
        strlen(a->name) - strlen(is_embedding ? ".lora_embedding_A" : ".lora_A.weight");
    cz_lora_module *module = &m->modules[m->n_modules++];
    *module = (cz_lora_module){
        .a = a,
        .b = sibling(m, a->name, length, is_embedding ? ".lora_embedding_B" : ".lora_B.weight"),
        .bias = sibling(m, a->name, length, ".lora_B.bias"),
        .is_embedding = is_embedding,
    };
    if (!are_factors(a, module->b))
        return cz_fail(
            err, CZ_ERR_FORMAT,
            "%s: \"%s\" is %s, and has no B of the same rank, from 1 to %zu; use another "
            "checkpoint",
            cz_table_name(m->trained), a->name, cz_shape_text(&a->shape).text, CZ_MAX_LORA_RANK);
    return cz_format(&module->name, err, "%s", unwrap(a->name, length).text);
}

static bool is_unstored_buffer(const lora_merge *m, const cz_entry *entry)
{
    return entry->kind == CZ_KIND_BUFFER &&
           !cz_name_map_get(&m->adapter->copies, entry->name, NULL) &&
           !cz_base_find(&m->base, cz_adapter_unwrap(entry->name).text);
}

static cz_status sort_tensors(lora_merge *m, cz_error *err)
{
    const size_t n_entries = cz_table_n_entries(m->trained);
    CZ_TRY(CZ_NEW(m->modules, n_entries, err));
    CZ_TRY(CZ_NEW(m->replacements, n_entries, err));
    size_t n_factors = 0;
    size_t n_skipped = 0;
    for (size_t i = 0; i < n_entries; i++) {
        const cz_entry *entry = cz_table_entry(m->trained, i);
        const bool is_embedding = cz_ends_with(entry->name, ".lora_embedding_A");
        if (is_embedding || cz_ends_with(entry->name, ".lora_A.weight")) {
            CZ_TRY(add_module(m, entry, is_embedding, err));
            n_factors += m->modules[m->n_modules - 1].bias ? 3 : 2;
        } else if (is_unstored_buffer(m, entry)) {
            n_skipped++;
        } else if (!strstr(entry->name, ".lora_")) {
            replacement *r = &m->replacements[m->n_replacements++];
            r->entry = entry;
            r->is_copy = cz_name_map_get(&m->adapter->copies, entry->name, NULL);
            CZ_TRY(cz_format(&r->name, err, "%s", unwrap(entry->name, strlen(entry->name)).text));
        }
    }
    if (n_factors + m->n_replacements + n_skipped != n_entries)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "%s has LoRA tensors other than pairs of A and B, which czero does not "
                       "merge; leave out --merge_lora, and merge the adapter with PEFT",
                       cz_table_name(m->trained));
    return CZ_OK;
}

/* A base that is given is checked, even where the checkpoint's own is merged. */
static cz_status open_base(lora_merge *m, const char *path, cz_error *err)
{
    const bool holds_base = cz_holds_base(m->ckpt);
    if (!holds_base && !path)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "%s does not hold the model to merge into; add --base MODEL", m->ckpt->dir);
    if (!holds_base || cz_base_has_weights(m->ckpt->fs, path))
        CZ_TRY(cz_adapter_open_given_base(m->ckpt, m->adapter, path, &m->base, m->out, err));
    if (!holds_base)
        return CZ_OK;
    cz_base_close(&m->base);
    m->base = (cz_base){0};
    return cz_adapter_open_own_base(m->ckpt, m->adapter, &m->base, err);
}

/* Choosing the weights that the updates are added to. */

static base_change *change_of(const lora_merge *m, const cz_entry *entry)
{
    return &m->changes[cz_table_index(m->base.table, entry)];
}

/* The base's values for one of the model's names, which it may store under another. */
static const cz_entry *find_in_base(const lora_merge *m, const char *name)
{
    const cz_entry *entry = cz_base_find(&m->base, name);
    return entry ? entry : m->base.tied[cz_name_tie(name)];
}

static cz_status note_replacement(lora_merge *m, const replacement *r, cz_error *err)
{
    const cz_entry *stored = cz_base_find(&m->base, r->name);
    const cz_entry *entry = find_in_base(m, r->name);
    if (entry)
        CZ_TRY(cz_base_check_shape(&m->base, entry, r->name, &r->entry->shape, true, err));
    if (stored)
        change_of(m, stored)->by_name = r->entry;
    if (entry && !r->is_copy)
        change_of(m, cz_base_untie(&m->base, entry))->by_tensor = r->entry;
    if (!stored && (r->is_copy || !entry) && !cz_starts_with(r->name, m->base.model_prefix.text))
        m->keeps_model_names = true;
    if (entry)
        cz_note_resizing(entry, r->entry, m->out);
    /* A checkpoint's own base has no other names for a tensor, and may lack a copy's original. */
    const bool may_have_rival = !entry && !m->base.is_own;
    for (size_t i = 0; may_have_rival && i < cz_table_n_entries(m->base.table); i++)
        CZ_TRY(cz_refuse_rival(m->ckpt, m->base.table, cz_table_entry(m->base.table, i), r->entry,
                               err));
    return CZ_OK;
}

/* Once the embedding or the head is a copy, the two are no longer tied, unless their copies are. */
static void note_untying(lora_merge *m, bool *needs_head)
{
    size_t n_copies = 0;
    size_t n_tied = 0;
    bool has_head = cz_base_find(&m->base, USUAL_HEAD) != NULL;
    for (const replacement *r = m->replacements; r < m->replacements + m->n_replacements; r++) {
        if (r->is_copy && cz_name_tie(r->name) == CZ_TIE_EMBEDDING) {
            n_copies++;
            n_tied += r->entry->tied_to != NULL;
            has_head |= cz_name_is_head(r->name);
        }
    }
    if (!m->base.tied[CZ_TIE_EMBEDDING] || n_copies == 0 || (n_tied > 0 && has_head))
        return;
    const char *task = cJSON_GetStringValue(cz_json_get(m->adapter->config, "task_type"));
    *needs_head = !has_head && task && cz_ends_with(task, "_LM");
    m->keeps_model_names |= *needs_head;
    m->out->unties_embeddings = true;
}

/* An adapter of a tied embedding or head changed only that one, so the head needs a tensor of its
 * own. Leaves its name in `parted_head`, unless the model has none. */
static cz_status note_parting(lora_merge *m, cz_error *err)
{
    const cz_lora_module *adapted = NULL;
    cz_name head = {""};
    for (const cz_lora_module *module = m->modules; module < m->modules + m->n_modules; module++) {
        const cz_name name = weight_name(module);
        if (cz_name_tie(name.text) != CZ_TIE_EMBEDDING)
            continue;
        adapted = module;
        if (cz_name_is_head(name.text))
            head = name;
    }
    if (!adapted || !m->base.tied[CZ_TIE_EMBEDDING] || m->out->unties_embeddings)
        return CZ_OK;
    size_t n_embeddings = 0;
    for (size_t i = 0; i < cz_table_n_entries(m->base.table); i++) {
        const cz_entry *entry = cz_table_entry(m->base.table, i);
        if (cz_name_tie(entry->name) != CZ_TIE_EMBEDDING)
            continue;
        n_embeddings += !cz_name_is_head(entry->name);
        if (cz_name_is_head(entry->name) && !*head.text)
            head = cz_name_of("%s", entry->name);
    }
    const char *task = cJSON_GetStringValue(cz_json_get(m->adapter->config, "task_type"));
    if (!*head.text && task && strcmp(task, "CAUSAL_LM") == 0)
        head = cz_name_of(USUAL_HEAD);
    const bool is_known = *head.text || m->base.is_own || (task && !cz_ends_with(task, "_LM"));
    if (!is_known || n_embeddings > 1 ||
        cJSON_IsTrue(cz_json_get(m->base.config, "is_encoder_decoder")))
        return cz_fail(
            err, CZ_ERR_UNSUPPORTED,
            "the adapter changes \"%s\", but not the layers that are tied to it, which "
            "czero cannot part in this model; leave out --merge_lora, and use the adapter",
            adapted->name);
    m->parted_head = head;
    m->out->unties_embeddings = *head.text != '\0';
    m->keeps_model_names |= m->out->unties_embeddings;
    return CZ_OK;
}

static cz_name output_name(const lora_merge *m, const cz_entry *stored)
{
    if (!m->keeps_model_names || !*m->base.model_prefix.text)
        return cz_name_of("%s", stored->name);
    return cz_name_is_head(stored->name) ? cz_name_of("%s", stored->name)
                                         : cz_base_model_name(&m->base, stored);
}

static cz_name new_name(const lora_merge *m, const char *name)
{
    if (m->keeps_model_names || cz_name_is_head(name))
        return cz_name_of("%s", name);
    return cz_name_of("%s%s", m->base.base_prefix.text,
                      cz_name_strip(name, m->base.model_prefix.text));
}

/* The adapter's values for an entry of the base, or NULL. */
static const cz_entry *replacement_of(const lora_merge *m, const cz_entry *entry)
{
    const cz_entry *own = change_of(m, entry)->by_name;
    return own ? own : change_of(m, cz_base_untie(&m->base, entry))->by_tensor;
}

static bool is_wanted(const cz_entry *entry)
{
    return entry->role == CZ_ROLE_WEIGHT && !cz_is_stale_buffer(entry);
}

static cz_status show_replacements(lora_merge *m, cz_error *err)
{
    m->adapter->table = NULL;
    CZ_TRY(cz_view_attach(m->view, m->trained, true, err));
    for (size_t i = 0; i < cz_table_n_entries(m->base.table); i++) {
        const cz_entry *entry = cz_table_entry(m->base.table, i);
        const cz_entry *trained = is_wanted(entry) ? replacement_of(m, entry) : NULL;
        if (trained)
            CZ_TRY(cz_view_show(m->view, trained, output_name(m, entry).text, NULL, err));
    }
    cz_listing added = {0};
    for (const replacement *r = m->replacements; r < m->replacements + m->n_replacements; r++) {
        const bool is_known = find_in_base(m, r->name) != NULL;
        if (cz_base_find(&m->base, r->name) || (is_known && !r->is_copy))
            continue;
        CZ_TRY(cz_view_show(m->view, r->entry, new_name(m, r->name).text, NULL, err));
        if (!is_known)
            cz_listing_add(&added, r->name);
    }
    if (added.count == 0 || cz_holds_file(m->ckpt->fs, m->ckpt->files_dir, CZ_MODEL_CONFIG_FILE))
        return CZ_OK;
    return cz_warn(&m->out->warnings, err,
                   "the adapter adds %s, which the base's config may not describe; give "
                   "from_pretrained() the class and the num_labels of the training",
                   cz_listing_text(&added).text);
}

static cz_status show_base(lora_merge *m, bool needs_head, cz_error *err)
{
    const char *origin = m->base.is_own ? NULL : CZ_ORIGIN_BASE;
    CZ_TRY(cz_base_attach(&m->base, m->view, err));
    for (size_t i = 0; i < cz_table_n_entries(m->base.table); i++) {
        const cz_entry *entry = cz_table_entry(m->base.table, i);
        if (is_wanted(entry) && !replacement_of(m, entry))
            CZ_TRY(cz_view_show(m->view, cz_base_untie(&m->base, entry), output_name(m, entry).text,
                                origin, err));
    }
    if (!needs_head)
        return CZ_OK;
    return cz_view_show(m->view, m->base.tied[CZ_TIE_EMBEDDING], USUAL_HEAD, origin, err);
}

/* A view ties the entries of one source, so the weights are attached twice. */
static cz_status part_head(lora_merge *m, cz_error *err)
{
    const cz_entry *stored = cz_base_find(&m->base, m->parted_head.text);
    const cz_name head = stored ? output_name(m, stored) : m->parted_head;
    const cz_name embedding = output_name(m, m->base.tied[CZ_TIE_EMBEDDING]);
    cz_table *tied = m->weights;
    cz_table *parted = NULL;
    CZ_TRY(cz_view_create(cz_table_name(tied), &m->view, &parted, err));
    m->weights = parted;
    CZ_TRY(cz_view_attach(m->view, tied, true, err));
    for (size_t i = 0; i < cz_table_n_entries(tied); i++) {
        const cz_entry *entry = cz_table_entry(tied, i);
        if (strcmp(entry->name, head.text) != 0)
            CZ_TRY(cz_view_show(m->view, entry, entry->name, NULL, err));
    }
    CZ_TRY(cz_view_attach(m->view, tied, false, err));
    return cz_view_show(m->view, cz_table_find(tied, embedding.text, CZ_ROLE_WEIGHT), head.text,
                        NULL, err);
}

static cz_status choose_weights(lora_merge *m, cz_error *err)
{
    bool needs_head = false;
    CZ_TRY(CZ_NEW(m->changes, cz_table_n_entries(m->base.table), err));
    for (size_t i = 0; i < m->n_replacements; i++)
        CZ_TRY(note_replacement(m, &m->replacements[i], err));
    note_untying(m, &needs_head);
    CZ_TRY(note_parting(m, err));
    if (m->out->unties_embeddings)
        CZ_TRY(cz_warn(&m->out->warnings, err,
                       "the embedding and the head trained apart, so the merged model needs "
                       "tie_word_embeddings set to false; a folder's config gets that"));
    CZ_TRY(cz_view_create(cz_table_name(m->trained), &m->view, &m->weights, err));
    CZ_TRY(show_replacements(m, err));
    CZ_TRY(show_base(m, needs_head, err));
    return *m->parted_head.text ? part_head(m, err) : CZ_OK;
}

/* Planning the updates. */

/* Starts an update of the module's weight or bias, and leaves that tensor in `*target`. */
static cz_status aim(lora_merge *m, const cz_lora_module *module, const char *name,
                     cz_low_rank_update *update, const cz_entry **target, cz_error *err)
{
    const cz_entry *stored = cz_base_find(&m->base, name);
    const cz_entry *shown = NULL;
    if (!stored)
        shown = cz_table_find(m->weights, new_name(m, name).text, CZ_ROLE_WEIGHT);
    if (!shown && (stored = find_in_base(m, name)))
        shown = cz_table_find(m->weights, output_name(m, stored).text, CZ_ROLE_WEIGHT);
    if (!shown || !cz_dtype_is_float(shown->dtype))
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s has no \"%s\" in floating point to merge into; give as --base the model "
                       "that was trained, not quantized",
                       cz_table_name(m->base.table), name);
    *target = cz_table_untie(m->weights, shown);
    *update = (cz_low_rank_update){
        .target = cz_table_index(m->weights, *target),
        .scale = (float)module->scale,
        .target_is_factors = m->base.is_own || !stored || replacement_of(m, stored),
    };
    return CZ_OK;
}

/* GPT-2's layers hold their weights transposed. The config's fan_in_fan_out tells only of the last
 * module that PEFT met, which may be the head. */
static bool has_transposed_layers(const lora_merge *m)
{
    const char *type = cJSON_GetStringValue(cz_json_get(m->base.config, "model_type"));
    if (cJSON_IsTrue(cz_json_get(m->adapter->config, "fan_in_fan_out")) ||
        (type && (strcmp(type, "gpt2") == 0 || strcmp(type, "openai-gpt") == 0)))
        return true;
    for (size_t i = 0; i < cz_table_n_entries(m->base.table); i++) {
        const cz_entry *entry = cz_table_entry(m->base.table, i);
        if (cz_name_ends(entry->name, "c_attn.weight"))
            return entry->shape.dims[1] == 3 * entry->shape.dims[0];
    }
    return false;
}

static bool is_transposed(const cz_lora_module *module, const cz_entry *target, bool transposes)
{
    if (module->is_of_parameter)
        return module->is_transposed;
    if (module->is_embedding)
        return true;
    cz_shape plain = module->a->shape;
    plain.dims[0] = module->b->shape.dims[0];
    /* A plain layer among transposed ones shows in its shape. */
    if (plain.dims[0] != plain.dims[1] && cz_shape_equal(&plain, &target->shape))
        return false;
    return transposes && plain.n_dims == 2 && !cz_name_is_head(weight_name(module).text);
}

static cz_status plan_weight(lora_merge *m, const cz_lora_module *module, bool transposes,
                             cz_error *err)
{
    cz_low_rank_update *update = &m->updates[m->n_updates++];
    const cz_entry *target = NULL;
    const cz_name name = weight_name(module);
    CZ_TRY(aim(m, module, name.text, update, &target, err));
    update->a = module->a;
    update->b = module->b;
    update->n_experts = module->n_experts;
    update->is_transposed = is_transposed(module, target, transposes);
    cz_shape shape = module->a->shape;
    shape.dims[0] = module->b->shape.dims[0];
    if (update->is_transposed)
        shape = (cz_shape){module->a->shape.n_dims, {shape.dims[1], shape.dims[0]}};
    const size_t n_rows = shape.dims[0];
    const size_t numel = cz_shape_numel(&shape);
    if (module->n_experts > 0)
        shape = (cz_shape){3, {module->n_experts, shape.dims[0], shape.dims[1]}};
    CZ_TRY(cz_base_check_shape(&m->base, target, name.text, &shape, false, err));
    if (numel == 0 || numel / n_rows > CZ_MAX_LORA_COLUMNS)
        return cz_fail(
            err, CZ_ERR_UNSUPPORTED,
            "\"%s\" is %s, but czero merges rows of 1 to %zu elements; merge it with PEFT",
            name.text, cz_shape_text(&shape).text, CZ_MAX_LORA_COLUMNS);
    return CZ_OK;
}

static cz_status plan_bias(lora_merge *m, const cz_lora_module *module, cz_error *err)
{
    cz_low_rank_update *update = &m->updates[m->n_updates++];
    const cz_entry *target = NULL;
    const cz_shape shape = {1, {module->b->shape.dims[0]}};
    CZ_TRY(aim(m, module, cz_name_of("%s.bias", module->name).text, update, &target, err));
    update->b = module->bias;
    CZ_TRY(cz_base_check_shape(&m->base, target, module->bias->name, &shape, false, err));
    return cz_base_check_shape(&m->base, target, module->bias->name, &module->bias->shape, false,
                               err);
}

static cz_status plan_updates(lora_merge *m, cz_error *err)
{
    const bool transposes = has_transposed_layers(m);
    CZ_TRY(CZ_NEW(m->updates, 2 * m->n_modules, err));
    for (const cz_lora_module *module = m->modules; module < m->modules + m->n_modules; module++) {
        CZ_TRY(plan_weight(m, module, transposes, err));
        if (module->bias)
            CZ_TRY(plan_bias(m, module, err));
    }
    return CZ_OK;
}

cz_status cz_merge(const cz_ckpt *ckpt, cz_adapter *adapter, const char *base_path,
                   cz_assembly *out, cz_error *err)
{
    lora_merge m = {.ckpt = ckpt, .adapter = adapter, .trained = adapter->table, .out = out};
    cz_status status;

    CZ_TRY_CLEANUP(open_base(&m, base_path, err));
    CZ_TRY_CLEANUP(sort_tensors(&m, err));
    CZ_TRY_CLEANUP(cz_lora_aim_at_parameters(ckpt, adapter, m.modules, m.n_modules, err));
    CZ_TRY_CLEANUP(cz_lora_set_scales(adapter, m.modules, m.n_modules, err));
    CZ_TRY_CLEANUP(choose_weights(&m, err));
    CZ_TRY_CLEANUP(plan_updates(&m, err));
    CZ_TRY_CLEANUP(cz_table_precheck(m.trained, 0, 1, err));
    status = cz_low_rank_open(m.weights, m.trained, m.updates, m.n_updates, &out->table, err);
    m.weights = NULL;
    if (status == CZ_OK)
        status = cz_check_vocabulary(ckpt, m.base.config, out, err);

cleanup:
    free(m.updates);
    free(m.changes);
    for (size_t i = 0; i < m.n_replacements; i++)
        free(m.replacements[i].name);
    free(m.replacements);
    for (size_t i = 0; i < m.n_modules; i++)
        free(m.modules[i].name);
    free(m.modules);
    cz_table_close(m.weights);
    cz_base_close(&m.base);
    return status;
}
