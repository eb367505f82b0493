#include "ckpt/hf/lora/adapter_base.h"

#include <string.h>

#include "ckpt/hf/base/check.h"
#include "ckpt/hf/base/vocabulary.h"

static bool is_of_model(const cz_entry *entry)
{
    cz_name saved;
    return entry->role == CZ_ROLE_WEIGHT &&
           cz_adapter_classify(entry->name, &saved) == CZ_PART_OF_MODEL;
}

/* For a factor, the weight that it adapts. */
static cz_name target_of(const char *saved_name)
{
    const cz_name name = cz_adapter_unwrap(saved_name);
    const char *factor = strstr(name.text, ".lora_");
    return factor ? cz_name_of("%.*s.weight", (int)(factor - name.text), name.text) : name;
}

/* The adapter alone may name only a tied head, which the base does not store. */
static cz_status align(const cz_ckpt *ckpt, const cz_adapter *adapter, cz_base *base, cz_error *err)
{
    cz_names names = {0};
    cz_status status = CZ_OK;
    for (size_t i = 0; i < cz_table_n_entries(adapter->table) && status == CZ_OK; i++)
        status = cz_names_add(&names, target_of(cz_table_entry(adapter->table, i)->name).text, err);
    for (size_t i = 0; i < ckpt->missing.count && status == CZ_OK; i++)
        status = cz_names_add(&names, target_of(ckpt->missing.names[i]).text, err);
    for (size_t i = 0; i < cz_table_n_entries(ckpt->table) && status == CZ_OK; i++) {
        const cz_entry *entry = cz_table_entry(ckpt->table, i);
        if (entry->kind == CZ_KIND_FROZEN)
            status = cz_names_add(&names, target_of(entry->name).text, err);
    }
    if (status == CZ_OK)
        status = cz_base_align(base, (const char *const *)names.names, names.count, err);
    cz_names_clear(&names);
    return status;
}

typedef struct given {
    const cz_adapter *adapter;
    const cz_base *base;
} given;

/* The copies of modules_to_save are the adapter's, even if they are frozen. */
static const cz_entry *find_in_given(const void *context, const char *trained_name)
{
    const given *g = context;
    const char *name = cz_name_strip(trained_name, g->adapter->strip_prefix);
    cz_name saved;
    if (cz_adapter_classify(name, &saved) != CZ_PART_OF_MODEL)
        return NULL;
    return cz_base_find(g->base, cz_adapter_unwrap(name).text);
}

cz_status cz_adapter_open_given_base(const cz_ckpt *ckpt, const cz_adapter *adapter,
                                     const char *path, cz_base *base, cz_assembly *notes,
                                     cz_error *err)
{
    const given g = {adapter, base};
    CZ_TRY(cz_base_open(ckpt, path, base, err));
    CZ_TRY(align(ckpt, adapter, base, err));
    for (size_t i = 0; i < cz_table_n_entries(ckpt->table); i++) {
        const cz_entry *entry = cz_table_entry(ckpt->table, i);
        const cz_entry *match =
            entry->role == CZ_ROLE_WEIGHT ? find_in_given(&g, entry->name) : NULL;
        if (!match || cz_is_stale_buffer(match))
            continue;
        CZ_TRY(cz_base_check_shape(base, match, cz_adapter_unwrap(entry->name).text, &entry->shape,
                                   true, err));
        cz_note_resizing(match, entry, notes);
    }
    if (cz_adapter_changes_base(adapter))
        return CZ_OK;
    const cz_base_lookup lookup = {base->table, find_in_given, &g};
    return cz_check_base(ckpt, &lookup, &notes->warnings, err);
}

static cz_status show_model(const cz_ckpt *ckpt, const cz_adapter *adapter, cz_view *view,
                            cz_error *err)
{
    CZ_TRY(cz_view_attach(view, ckpt->table, false, err));
    for (size_t i = 0; i < cz_table_n_entries(ckpt->table); i++) {
        const cz_entry *entry = cz_table_entry(ckpt->table, i);
        const char *name = cz_name_strip(entry->name, adapter->strip_prefix);
        if (is_of_model(entry) && !cz_name_is_outside_model(entry->name))
            CZ_TRY(cz_view_show(view, entry, cz_adapter_unwrap(name).text, NULL, err));
    }
    return CZ_OK;
}

cz_status cz_adapter_open_own_base(const cz_ckpt *ckpt, const cz_adapter *adapter, cz_base *base,
                                   cz_error *err)
{
    cz_view *view = NULL;
    CZ_TRY(cz_view_create(ckpt->dir, &view, &base->table, err));
    CZ_TRY(show_model(ckpt, adapter, view, err));
    return cz_base_adopt(ckpt, base, err);
}
