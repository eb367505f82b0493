#include "ckpt/formats/deepspeed/listing.h"

#include <string.h>

#include "core/numbers.h"
#include "core/text.h"

#define SAVE_WHOLE "load it with DeepSpeed, and save the whole model's weights from there"

cz_status cz_ds_refuse(const char *dir, cz_ds_foreign layout, const char *sign, cz_error *err)
{
    static const struct {
        const char *name;
        const char *remedy;
    } layouts[] = {
        [CZ_DS_EXPERTS] = {"a checkpoint with experts (MoE)", SAVE_WHOLE},
        [CZ_DS_PIPELINE] = {"a pipeline parallel checkpoint", SAVE_WHOLE},
        [CZ_DS_TENSOR_PARALLEL] = {"a tensor parallel checkpoint", SAVE_WHOLE},
        [CZ_DS_MICS] = {"a MiCS checkpoint", SAVE_WHOLE},
        [CZ_DS_NVME] = {"a checkpoint with tensors in NVMe swap files", SAVE_WHOLE},
        [CZ_DS_QUANTIZED] = {"a checkpoint with quantized frozen weights", SAVE_WHOLE},
        [CZ_DS_UNIVERSAL] = {"a universal checkpoint", "give the tag that it was converted from"},
    };
    return cz_fail(err, CZ_ERR_UNSUPPORTED, "%s is %s, as %s shows, which czero does not read; %s",
                   dir, layouts[layout].name, sign, layouts[layout].remedy);
}

static bool take_word(const char **text, const char *word)
{
    if (!cz_starts_with(*text, word))
        return false;
    *text += strlen(word);
    return true;
}

/* A number past the limit on ranks reads as that limit. */
static bool take_number(const char **text, size_t *out)
{
    const size_t n_digits = strspn(*text, "0123456789");
    *out = 0;
    for (size_t i = 0; i < n_digits; i++)
        *out = cz_min(*out * 10 + (size_t)((*text)[i] - '0'), CZ_DS_MAX_RANKS);
    *text += n_digits;
    return n_digits > 0;
}

bool cz_ds_parse_name(const char *text, const char *suffix, cz_ds_name *out)
{
    *out = (cz_ds_name){0};
    out->is_bf16 = take_word(&text, "bf16_");
    out->has_rank = take_word(&text, "zero_pp_rank_");
    if (out->has_rank && !(take_number(&text, &out->rank) && take_word(&text, "_")))
        return false;
    if (!take_word(&text, "mp_rank_") || !take_number(&text, &out->mp_rank))
        return false;
    if (out->has_rank && take_word(&text, "_optim_states"))
        out->kind = CZ_DS_OPTIMIZER_FILE;
    else if (out->is_bf16 || !take_word(&text, "_model_states"))
        return false;
    return strcmp(text, suffix) == 0;
}

static bool shows(const char *name, cz_ds_foreign layout)
{
    cz_ds_name parsed;
    const bool holds_states = cz_ends_with(name, "_states.pt");
    switch (layout) {
    case CZ_DS_EXPERTS:
        return holds_states && (strstr(name, "expert_") || cz_starts_with(name, "expp_rank_"));
    case CZ_DS_PIPELINE:
        return holds_states && cz_starts_with(name, "layer_");
    case CZ_DS_TENSOR_PARALLEL:
        return cz_ds_parse_name(name, ".pt", &parsed) && parsed.mp_rank > 0;
    case CZ_DS_NVME:
        return strcmp(name, "offloaded_tensors") == 0;
    default:
        return false;
    }
}

static cz_status refuse_by_names(const char *dir, const cz_names *names, cz_error *err)
{
    /* The stages of a pipeline are numbered as tensor parallel ranks are, so the order matters. */
    for (cz_ds_foreign layout = CZ_DS_EXPERTS; layout <= CZ_DS_NVME; layout++) {
        for (size_t i = 0; i < names->count; i++) {
            if (shows(names->names[i], layout))
                return cz_ds_refuse(dir, layout, names->names[i], err);
        }
    }
    return CZ_OK;
}

static cz_status count_files(const char *dir, const cz_names *names, cz_ds_listing *out,
                             cz_error *err)
{
    const char *firsts[CZ_DS_N_FILE_KINDS] = {0};
    for (size_t i = 0; i < names->count; i++) {
        const char *text = names->names[i];
        cz_ds_name name;
        if (!cz_ds_parse_name(text, ".pt", &name))
            continue;
        if (name.rank >= CZ_DS_MAX_RANKS)
            return cz_fail(err, CZ_ERR_UNSUPPORTED,
                           "%s/%s is past the %zu ranks that czero reads; move it away if it is "
                           "no part of the checkpoint",
                           dir, text, CZ_DS_MAX_RANKS);
        const bool is_model = name.kind == CZ_DS_MODEL_FILE;
        bool *style = is_model ? &out->model_has_ranks : &out->is_bf16;
        const bool own_style = is_model ? name.has_rank : name.is_bf16;
        if (firsts[name.kind] && *style != own_style)
            return cz_fail(err, CZ_ERR_FORMAT,
                           "%s holds both %s and %s, which come from different runs; move the "
                           "other run's files away",
                           dir, firsts[name.kind], text);
        if (!firsts[name.kind])
            firsts[name.kind] = text;
        *style = own_style;
        out->n_ranks[name.kind] = cz_max(out->n_ranks[name.kind], name.rank + 1);
    }
    return CZ_OK;
}

static bool is_universal(const cz_fs *fs, const char *dir)
{
    return cz_holds_file(fs, dir, "zero/optimizer_state.pt");
}

cz_status cz_ds_list(const cz_fs *fs, const char *dir, cz_ds_listing *out, cz_error *err)
{
    *out = (cz_ds_listing){0};
    cz_names names = {0};
    cz_status status;

    CZ_TRY_CLEANUP(cz_list_folder(fs, dir, &names, err));
    CZ_TRY_CLEANUP(refuse_by_names(dir, &names, err));
    CZ_TRY_CLEANUP(count_files(dir, &names, out, err));
    if (out->n_ranks[CZ_DS_OPTIMIZER_FILE] == 0 && is_universal(fs, dir))
        status = cz_ds_refuse(dir, CZ_DS_UNIVERSAL, "zero/optimizer_state.pt", err);

cleanup:
    cz_names_clear(&names);
    return status;
}

cz_status cz_ds_path(const char *dir, const cz_ds_listing *listing, cz_ds_file_kind kind,
                     size_t rank, char **out, cz_error *err)
{
    if (kind == CZ_DS_OPTIMIZER_FILE)
        return cz_format(out, err, "%s/%szero_pp_rank_%zu_mp_rank_00_optim_states.pt", dir,
                         listing->is_bf16 ? "bf16_" : "", rank);
    if (listing->model_has_ranks)
        return cz_format(out, err, "%s/zero_pp_rank_%zu_mp_rank_00_model_states.pt", dir, rank);
    return cz_format(out, err, "%s/mp_rank_00_model_states.pt", dir);
}
