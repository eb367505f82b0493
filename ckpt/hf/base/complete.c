#include "ckpt/hf/base/complete.h"

#include <string.h>

#include "ckpt/hf/base/base.h"
#include "ckpt/hf/base/check.h"
#include "ckpt/hf/base/rivals.h"
#include "ckpt/hf/base/vocabulary.h"
#include "ckpt/hf/model_config.h"
#include "ckpt/table/view.h"
#include "core/dtype.h"
#include "core/memory.h"
#include "core/name_map.h"
#include "core/numbers.h"

/* What has become of an entry of the base. */
typedef struct base_use {
    bool is_named;        /* By the checkpoint, with or without values. */
    const cz_entry *held; /* Of a first entry: the checkpoint's own values for that tensor. */
} base_use;

typedef struct completion {
    cz_ckpt *ckpt;
    const cz_weights_options *options;
    cz_assembly *out;
    cz_view *view;
    cz_base base;
    base_use *uses;
    /* The checkpoint's tensors that the base has no name for. */
    const cz_entry **unmatched;
    size_t n_unmatched;
    cz_listing missing;
} completion;

static const char *output_name(const completion *c, const char *name)
{
    return cz_name_strip(name, c->options->strip_prefix);
}

static base_use *use_of(const completion *c, const cz_entry *entry)
{
    return &c->uses[cz_table_index(c->base.table, entry)];
}

static bool is_weight_of_model(const cz_entry *entry)
{
    return entry->role == CZ_ROLE_WEIGHT && !cz_name_is_outside_model(entry->name);
}

static bool holds_only_model(const cz_table *table)
{
    for (size_t i = 0; i < cz_table_n_entries(table); i++) {
        if (cz_name_is_outside_model(cz_table_entry(table, i)->name))
            return false;
    }
    return true;
}

static cz_status show_own(completion *c, cz_error *err)
{
    cz_table *own = c->ckpt->table;
    CZ_TRY(cz_view_attach(c->view, own, false, err));
    for (size_t i = 0; i < cz_table_n_entries(own); i++) {
        const cz_entry *entry = cz_table_entry(own, i);
        const bool is_excluded = c->options->exclude_frozen && entry->kind == CZ_KIND_FROZEN;
        if (is_weight_of_model(entry) && !is_excluded)
            CZ_TRY(cz_view_show(c->view, entry, output_name(c, entry->name), NULL, err));
    }
    return CZ_OK;
}

static cz_status align(completion *c, cz_error *err)
{
    const cz_names *missing = &c->ckpt->missing;
    const size_t n_held = cz_table_n_entries(c->out->table);
    const char **names = NULL;
    CZ_TRY(CZ_NEW(names, n_held + missing->count, err));
    for (size_t i = 0; i < n_held; i++)
        names[i] = cz_table_entry(c->out->table, i)->name;
    for (size_t i = 0; i < missing->count; i++)
        names[n_held + i] = output_name(c, missing->names[i]);
    const cz_status status = cz_base_align(&c->base, names, n_held + missing->count, err);
    free(names);
    return status;
}

static const cz_entry *find_in_base(const void *context, const char *name)
{
    const completion *c = context;
    return cz_base_find(&c->base, output_name(c, name));
}

static cz_status match_entry(completion *c, const cz_entry *entry, cz_listing *relabelled,
                             cz_error *err)
{
    const char *name = output_name(c, entry->name);
    const cz_entry *match = cz_base_find(&c->base, name);
    if (!match) {
        if (!entry->tied_to)
            c->unmatched[c->n_unmatched++] = entry;
        return CZ_OK;
    }
    CZ_TRY(cz_base_check_shape(&c->base, match, name, &entry->shape, true, err));
    use_of(c, match)->is_named = true;
    use_of(c, cz_base_untie(&c->base, match))->held = entry;
    cz_note_resizing(match, entry, c->out);
    if (cz_name_is_label_head(name) && !cz_shape_equal(&entry->shape, &match->shape))
        cz_listing_add(relabelled, name);
    return CZ_OK;
}

/* With the base's config, from_pretrained() would drop blocks that trained, or draw new ones. */
static cz_status check_depth(const completion *c, cz_error *err)
{
    const size_t base_depth = cz_table_depth(c->base.table);
    size_t depth = cz_table_depth(c->ckpt->table);
    for (size_t i = 0; i < c->ckpt->missing.count; i++)
        depth = cz_max(depth, cz_name_depth(c->ckpt->missing.names[i]));
    const bool fits = depth == base_depth || (depth < base_depth && !c->ckpt->names_all);
    if (fits || !c->base.config || c->ckpt->options.allow_mismatch)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s has %zu blocks, but %s has %zu; give as --base the model that was trained, "
                   "or take this one with --allow_mismatch",
                   c->ckpt->dir, depth, c->options->base, base_depth);
}

/* Whether it lies in a module whose weight in the base the checkpoint does not have. */
static bool replaces_layer(const completion *c, const char *name)
{
    for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.')) {
        const cz_name weight = cz_name_of("%.*s.weight", (int)(dot - name), name);
        const cz_entry *entry = cz_base_find(&c->base, weight.text);
        if (entry && !use_of(c, entry)->is_named)
            return true;
    }
    return false;
}

static cz_status note_differences(const completion *c, cz_error *err)
{
    /* A part of the names does not show which prefix they all have. */
    if (!c->options->exclude_frozen)
        CZ_TRY(cz_format(&c->out->prefix_over_base, err, "%s", c->base.model_prefix.text));
    for (size_t i = 0; i < c->n_unmatched; i++) {
        const char *name = output_name(c, c->unmatched[i]->name);
        if (c->unmatched[i]->kind != CZ_KIND_BUFFER && replaces_layer(c, name))
            return cz_format(&c->out->replaced_layer, err, "%s", name);
    }
    return CZ_OK;
}

static cz_status match_all(completion *c, cz_error *err)
{
    cz_listing added = {0};
    CZ_TRY(CZ_NEW(c->unmatched, cz_table_n_entries(c->ckpt->table), err));
    for (size_t i = 0; i < cz_table_n_entries(c->ckpt->table); i++) {
        const cz_entry *entry = cz_table_entry(c->ckpt->table, i);
        if (is_weight_of_model(entry))
            CZ_TRY(match_entry(c, entry, &added, err));
    }
    for (size_t i = 0; i < c->ckpt->missing.count; i++) {
        const cz_entry *entry = find_in_base(c, c->ckpt->missing.names[i]);
        if (entry)
            use_of(c, entry)->is_named = true;
    }
    CZ_TRY(note_differences(c, err));
    if (cz_holds_file(c->ckpt->fs, c->ckpt->files_dir, CZ_MODEL_CONFIG_FILE))
        return CZ_OK;
    CZ_TRY(check_depth(c, err));
    for (size_t i = 0; i < c->n_unmatched; i++)
        cz_listing_add(&added, output_name(c, c->unmatched[i]->name));
    if (added.count == 0)
        return CZ_OK;
    return cz_warn(&c->out->warnings, err,
                   "the base lacks %s; give from_pretrained() the class and the num_labels of the "
                   "training",
                   cz_listing_text(&added).text);
}

/* The name under which an entry of the base is still to be shown, or an empty name. If the
 * checkpoint has all of its model's names, no other entry is shown: the model lacks it, or has it
 * under another name. */
static cz_name unnamed(const completion *c, const cz_entry *entry)
{
    if (c->ckpt->names_all)
        return (cz_name){""};
    if (entry->role != CZ_ROLE_WEIGHT || use_of(c, entry)->is_named || cz_is_stale_buffer(entry))
        return (cz_name){""};
    const cz_name name = cz_base_model_name(&c->base, entry);
    return cz_table_find(c->out->table, name.text, CZ_ROLE_WEIGHT) ? (cz_name){""} : name;
}

/* A name that only the base knows for a tensor that trained must not get the values from before. */
static cz_status show_ties_of_base(completion *c, cz_error *err)
{
    for (size_t i = 0; i < cz_table_n_entries(c->base.table); i++) {
        const cz_entry *entry = cz_table_entry(c->base.table, i);
        const cz_name name = unnamed(c, entry);
        const cz_entry *held = *name.text ? use_of(c, cz_base_untie(&c->base, entry))->held : NULL;
        if (held)
            CZ_TRY(cz_view_show(c->view, held, name.text, NULL, err));
    }
    return CZ_OK;
}

/* Whether the base's unused tensors have exactly as many elements as the checkpoint's unmatched
 * tensors, and so are the same tensors under their old names. Only names with `word` count. */
static bool is_accounted_for(const completion *c, const char *word)
{
    size_t own_numel = 0;
    size_t base_numel = 0;
    bool has_rival = false;
    for (size_t i = 0; i < c->n_unmatched; i++) {
        if (strstr(c->unmatched[i]->name, word))
            own_numel += cz_shape_numel(&c->unmatched[i]->shape);
    }
    for (size_t i = 0; i < cz_table_n_entries(c->base.table); i++) {
        const cz_entry *entry = cz_table_entry(c->base.table, i);
        if (!strstr(entry->name, word) || !*unnamed(c, entry).text)
            continue;
        base_numel += cz_shape_numel(&entry->shape);
        for (size_t j = 0; j < c->n_unmatched && !has_rival; j++)
            has_rival = cz_is_rival(entry, c->unmatched[j]);
    }
    return has_rival && own_numel == base_numel;
}

static cz_status drop_rivals(completion *c, cz_error *err)
{
    const bool has_all = is_accounted_for(c, "");
    const bool has_experts = is_accounted_for(c, "experts.");
    for (size_t i = 0; i < cz_table_n_entries(c->base.table); i++) {
        const cz_entry *entry = cz_table_entry(c->base.table, i);
        if (has_all || (has_experts && strstr(entry->name, "experts.")))
            use_of(c, entry)->is_named = true;
        if (!*unnamed(c, entry).text)
            continue;
        for (size_t j = 0; j < c->n_unmatched; j++)
            CZ_TRY(cz_refuse_rival(c->ckpt, c->base.table, entry, c->unmatched[j], err));
    }
    return CZ_OK;
}

/* The base may hold a tied tensor under any one of its names. */
static cz_status show_missing(completion *c, cz_error *err)
{
    const cz_names *names = &c->ckpt->missing;
    char *const *firsts = c->ckpt->missing_firsts.names;
    cz_name_map found = {0};
    cz_status status = CZ_OK;
    for (size_t i = 0; i < names->count && status == CZ_OK; i++) {
        const cz_entry *entry = find_in_base(c, names->names[i]);
        if (entry && !cz_name_map_get(&found, firsts[i], NULL))
            status = cz_name_map_put(&found, firsts[i], cz_table_index(c->base.table, entry), err);
    }
    for (size_t i = 0; i < names->count && status == CZ_OK; i++) {
        const char *name = output_name(c, names->names[i]);
        size_t index = 0;
        if (cz_name_map_get(&found, firsts[i], &index))
            status = cz_view_show(c->view, cz_table_entry(c->base.table, index), name,
                                  CZ_ORIGIN_BASE, err);
        else
            cz_listing_add(&c->missing, name);
    }
    cz_name_map_clear(&found);
    return status;
}

static cz_status show_unnamed(completion *c, cz_error *err)
{
    cz_listing added = {0};
    for (size_t i = 0; i < cz_table_n_entries(c->base.table); i++) {
        const cz_entry *entry = cz_table_entry(c->base.table, i);
        const cz_name name = unnamed(c, entry);
        if (*name.text) {
            CZ_TRY(cz_view_show(c->view, entry, name.text, CZ_ORIGIN_BASE, err));
            cz_listing_add(&added, name.text);
        }
    }
    if (added.count == 0)
        return CZ_OK;
    return cz_warn(&c->out->warnings, err,
                   "the base also supplies %s, which the checkpoint does not mention",
                   cz_listing_text(&added).text);
}

static cz_status open_base(completion *c, cz_error *err)
{
    CZ_TRY(cz_base_open(c->ckpt, c->options->base, &c->base, err));
    CZ_TRY(CZ_NEW(c->uses, cz_table_n_entries(c->base.table), err));
    CZ_TRY(align(c, err));
    CZ_TRY(match_all(c, err));
    const cz_base_lookup lookup = {c->base.table, find_in_base, c};
    return cz_check_base(c->ckpt, &lookup, &c->out->warnings, err);
}

static cz_status show_base(completion *c, cz_error *err)
{
    CZ_TRY(show_ties_of_base(c, err));
    CZ_TRY(drop_rivals(c, err));
    CZ_TRY(cz_base_attach(&c->base, c->view, err));
    CZ_TRY(show_missing(c, err));
    CZ_TRY(show_unnamed(c, err));
    return cz_check_vocabulary(c->ckpt, c->base.config, c->out, err);
}

static bool has_lora(const cz_table *table)
{
    for (size_t i = 0; i < cz_table_n_entries(table); i++) {
        if (strstr(cz_table_entry(table, i)->name, ".lora_"))
            return true;
    }
    return false;
}

static cz_status settle_missing(completion *c, bool has_base, cz_error *err)
{
    const cz_weights_options *o = c->options;
    const cz_listed names = cz_listing_text(&c->missing);
    if (c->missing.count > 0 && (o->allow_missing || o->exclude_frozen))
        return cz_warn(&c->out->warnings, err, "left out, for lack of values: %s", names.text);
    if (c->missing.count > 0 && has_base)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "neither %s nor %s holds values for %s; give as --base the model that was "
                       "trained, or write the rest with --allow_missing",
                       c->ckpt->dir, o->base, names.text);
    if (c->missing.count > 0)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s holds no values for %s; supply them from the model that was trained "
                       "with --base MODEL, or write the rest with --allow_missing",
                       c->ckpt->dir, names.text);
    if (!c->ckpt->doubt || has_base || o->allow_missing || o->exclude_frozen)
        return CZ_OK;
    /* The Trainer saves every PEFT model so, and that state dict is loaded on top of its base. */
    if (has_lora(c->ckpt->table))
        return cz_warn(&c->out->warnings, err, "the checkpoint has an adapter, but not its base");
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s may lack tensors: %s; supply them with --base MODEL, or write the rest with "
                   "--allow_missing",
                   c->ckpt->dir, c->ckpt->doubt);
}

cz_status cz_complete(cz_ckpt *ckpt, const cz_weights_options *options, bool may_borrow,
                      cz_assembly *out, cz_error *err)
{
    completion c = {.ckpt = ckpt, .options = options, .out = out};
    /* What a checkpoint lacks never trained, so it is excluded with the frozen tensors. */
    const bool has_base = options->base && !options->exclude_frozen;
    cz_status status;

    out->is_borrowed = may_borrow && !has_base && !options->exclude_frozen &&
                       !options->strip_prefix && holds_only_model(ckpt->table);
    if (out->is_borrowed) {
        out->table = ckpt->table;
    } else {
        CZ_TRY(cz_view_create(ckpt->dir, &c.view, &out->table, err));
        CZ_TRY(show_own(&c, err));
    }
    if (has_base || cz_base_has_weights(ckpt->fs, options->base))
        CZ_TRY_CLEANUP(open_base(&c, err));
    if (has_base)
        CZ_TRY_CLEANUP(show_base(&c, err));
    for (size_t i = 0; i < ckpt->missing.count && !has_base; i++)
        cz_listing_add(&c.missing, output_name(&c, ckpt->missing.names[i]));
    status = settle_missing(&c, has_base, err);

cleanup:
    free(c.unmatched);
    free(c.uses);
    cz_base_close(&c.base);
    return status;
}
