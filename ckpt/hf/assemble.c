#include "ckpt/hf/assemble.h"

#include <inttypes.h>
#include <stdlib.h>

#include "ckpt/best.h"
#include "ckpt/hf/base/complete.h"
#include "ckpt/hf/lora/adapter_base.h"
#include "ckpt/hf/lora/merge.h"
#include "ckpt/hf/names.h"

static cz_status check_prefix(const cz_ckpt *ckpt, const char *prefix, cz_error *err)
{
    const char *name = "";
    for (size_t i = cz_table_n_entries(ckpt->table); i-- > 0;) {
        name = cz_table_entry(ckpt->table, i)->name;
        if (cz_name_strip(name, prefix) != name)
            return CZ_OK;
    }
    return cz_fail(err, CZ_ERR_ARGUMENT,
                   "no name in %s starts with \"%s\": they are like \"%s\"; give --strip_prefix "
                   "whole parts of such a name",
                   ckpt->dir, prefix, name);
}

cz_status cz_weights_options_check(const cz_weights_options *options, cz_error *err)
{
    if (options->merge_lora && options->as_state_dict)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "a merged model has other names than the state dict; set only one of "
                       "merge_lora and as_state_dict");
    if (options->merge_lora && options->exclude_frozen)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "a merged model is made of frozen weights; leave out --merge_lora or "
                       "--exclude_frozen_parameters");
    return CZ_OK;
}

/* An adapter takes only the tokenizer from it. */
static cz_status check_given_base(const cz_ckpt *ckpt, const cz_adapter *adapter, const char *path,
                                  cz_assembly *out, cz_error *err)
{
    if (!cz_base_has_weights(ckpt->fs, path))
        return CZ_OK;
    cz_base base = {0};
    const cz_status status = cz_adapter_open_given_base(ckpt, adapter, path, &base, out, err);
    cz_base_close(&base);
    return status;
}

static cz_status assemble_lora(cz_ckpt *ckpt, const cz_weights_options *options, cz_assembly *out,
                               cz_error *err)
{
    cz_adapter adapter = {0};
    cz_status status = cz_adapter_open(ckpt, options, &adapter, out, err);
    if (status == CZ_OK && options->merge_lora) {
        status = cz_merge(ckpt, &adapter, options->base, out, err);
    } else if (status == CZ_OK) {
        status = check_given_base(ckpt, &adapter, options->base, out, err);
        out->is_adapter = true;
        out->table = adapter.table;
        adapter.table = NULL;
    }
    cz_adapter_close(&adapter);
    return status;
}

cz_status cz_assemble(cz_ckpt *ckpt, const cz_weights_options *options, bool may_borrow,
                      cz_assembly *out, cz_error *err)
{
    *out = (cz_assembly){0};
    CZ_TRY(cz_weights_options_check(options, err));
    if (options->strip_prefix)
        CZ_TRY(check_prefix(ckpt, options->strip_prefix, err));
    if (!options->as_state_dict && cz_has_adapter(ckpt))
        return assemble_lora(ckpt, options, out, err);
    if (options->merge_lora)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "--merge_lora needs the adapter's settings, but %s has no " CZ_ADAPTER_CONFIG
                       "; copy it there, or do not merge",
                       ckpt->files_dir);
    return cz_complete(ckpt, options, may_borrow, out, err);
}

cz_status cz_assembly_begin_view(cz_assembly *assembly, cz_view **view, cz_error *err)
{
    cz_table *whole = assembly->table;
    cz_table *shown = NULL;
    const bool owns = !assembly->is_borrowed;
    CZ_TRY(cz_view_create(cz_table_name(whole), view, &shown, err));
    assembly->table = shown;
    assembly->is_borrowed = false;
    return cz_view_attach(*view, whole, owns, err);
}

void cz_assembly_clear(cz_assembly *assembly)
{
    if (!assembly->is_borrowed)
        cz_table_close(assembly->table);
    cz_names_clear(&assembly->warnings);
    free(assembly->adapter_path);
    free(assembly->prefix_over_base);
    free(assembly->replaced_layer);
    *assembly = (cz_assembly){0};
}

/* For a caller who took whichever tag is the newest. */
static cz_status note_best(const cz_ckpt *ckpt, cz_names *warnings, cz_error *err)
{
    const cz_best_tag best =
        ckpt->is_named ? (cz_best_tag){0} : cz_find_best_tag(ckpt->fs, ckpt->dir);
    if (best.step == 0 || best.step == cz_ckpt_step(ckpt))
        return CZ_OK;
    return cz_warn(warnings, err,
                   "these are the weights of step %" PRIu64 "; the run's best is step %" PRIu64
                   ", under the tag %s",
                   cz_ckpt_step(ckpt), best.step, best.name.text);
}

cz_status cz_ckpt_weights(cz_ckpt *ckpt, const cz_weights_options *options, cz_table **out,
                          cz_error *err)
{
    *out = NULL;
    cz_weights_options own = CZ_WEIGHTS_OPTIONS_INIT;
    if (options)
        CZ_TRY(cz_sized_read(&own, options, "cz_weights_options", err));
    cz_assembly assembly;
    cz_status status = cz_assemble(ckpt, &own, false, &assembly, err);
    if (status == CZ_OK)
        status = note_best(ckpt, &assembly.warnings, err);
    if (status == CZ_OK) {
        for (size_t i = 0; i < assembly.warnings.count && own.warn; i++)
            own.warn(own.context, assembly.warnings.names[i]);
        *out = assembly.table;
        assembly.table = NULL;
    }
    cz_assembly_clear(&assembly);
    return status;
}
