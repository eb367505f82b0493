#include "ckpt/hf/base/vocabulary.h"

#include <string.h>

#include "ckpt/hf/model_config.h"
#include "ckpt/hf/names.h"

void cz_note_resizing(const cz_entry *in_base, const cz_entry *entry, cz_assembly *assembly)
{
    if (cz_name_tie(in_base->name) == CZ_TIE_EMBEDDING &&
        in_base->shape.dims[0] != entry->shape.dims[0])
        assembly->vocab_size = entry->shape.dims[0];
}

cz_status cz_check_vocabulary(const cz_ckpt *ckpt, const cJSON *base_config,
                              const cz_assembly *assembly, cz_error *err)
{
    cJSON *config = NULL;
    CZ_TRY(cz_model_json_load(ckpt->fs, ckpt->files_dir, CZ_MODEL_CONFIG_FILE, &config, err));
    const size_t size = assembly->vocab_size ? assembly->vocab_size : cz_config_vocab_size(config);
    const size_t base_size = cz_config_vocab_size(base_config);
    cJSON_Delete(config);
    for (size_t i = 0; size > 0 && i < cz_table_n_entries(assembly->table); i++) {
        const cz_entry *entry = cz_table_entry(assembly->table, i);
        const size_t n_rows = entry->shape.dims[0];
        /* Some models have more rows than their configs say. */
        const bool is_old = base_size > 0 ? n_rows == base_size && n_rows != size : n_rows < size;
        if (is_old && cz_name_tie(entry->name) != CZ_TIE_NONE && entry->origin &&
            strcmp(entry->origin, CZ_ORIGIN_BASE) == 0)
            return cz_fail(err, CZ_ERR_FORMAT,
                           "the model of %s had %zu tokens, but \"%s\" is only in the base, with "
                           "%zu; give as --base the model as it was after the resizing",
                           ckpt->dir, size, entry->name, n_rows);
    }
    return CZ_OK;
}
