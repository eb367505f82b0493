/* A run's LoRA settings, from its flags and from the adapter that it starts from. */
#include "ckpt/hf/names.h"
#include "core/memory.h"
#include "train/model/graph_build.h"
#include "train/setup/inputs.h"

static cz_status end_with_null(cz_names *names, cz_error *err)
{
    CZ_TRY(CZ_RESERVE(names->names, names->capacity, names->count + 1, err));
    names->names[names->count] = NULL;
    return CZ_OK;
}

/* A flag's words replace the names, if it has values. */
static cz_status take_words(const char *const *values, const char *flag, const char *example,
                            cz_names *names, cz_error *err)
{
    if (!values || !*values)
        return end_with_null(names, err);
    cz_names_clear(names);
    for (cz_words words = {.values = values}; cz_words_next(&words);)
        CZ_TRY(cz_names_add(names, cz_name_of("%.*s", (int)words.length, words.text).text, err));
    if (names->count == 0)
        return cz_fail(err, CZ_ERR_CONFIG, "%s names no module; give some, such as %s", flag,
                       example);
    return end_with_null(names, err);
}

/* The flag that asks for another rank or scale than the adapter was trained with, or NULL. */
static const char *find_contradiction(const cz_train_options *options, const cz_lora *own)
{
    const cz_given_options *given = &options->given;
    if (given->use_peft && !options->use_peft)
        return "--use_peft";
    if (given->lora_r && options->lora_r != own->rank)
        return "--lora_r";
    if (given->lora_alpha && options->lora_alpha != own->alpha)
        return "--lora_alpha";
    if (given->use_rslora && options->use_rslora != own->is_rank_stabilized)
        return "--use_rslora";
    return NULL;
}

static cz_status follow_adapter(cz_inputs *inputs, cz_lora *lora, cz_error *err)
{
    const cz_train_options *options = inputs->options;
    const cz_source_adapter *adapter = &inputs->adapter;
    const char *flag = find_contradiction(options, &adapter->lora);
    *lora = adapter->lora;
    if (flag)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%s is an adapter of rank %zu and alpha %g, %s rsLoRA, which %s "
                       "contradicts; drop that flag, or merge the adapter first, with "
                       "`zero_to_fp32 CHECKPOINT merged --merge_lora` or PEFT's merge_and_unload()",
                       options->model_name_or_path, lora->rank, lora->alpha,
                       lora->is_rank_stabilized ? "with" : "without", flag);
    if (options->given.lora_dropout)
        lora->dropout = options->lora_dropout;
    return cz_source_adapter_list(adapter, &inputs->lora_targets, &inputs->lora_copies, err);
}

cz_status cz_inputs_set_lora(cz_inputs *inputs, cz_error *err)
{
    const cz_train_options *options = inputs->options;
    cz_lora lora = {
        .rank = options->lora_r,
        .alpha = options->lora_alpha,
        .dropout = options->lora_dropout,
        .is_rank_stabilized = options->use_rslora,
    };
    if (inputs->adapter.repo)
        CZ_TRY(follow_adapter(inputs, &lora, err));
    if (lora.rank == 0)
        return cz_check_lora_has_rank(options, err);
    CZ_TRY(take_words(options->lora_target_modules, "--lora_target_modules",
                      "q_proj,v_proj, or all-linear", &inputs->lora_targets, err));
    CZ_TRY(take_words(options->lora_modules_to_save, "--lora_modules_to_save", "lm_head",
                      &inputs->lora_copies, err));
    lora.targets = (const char *const *)inputs->lora_targets.names;
    lora.copies = (const char *const *)inputs->lora_copies.names;
    return cz_model_set_lora(&inputs->config, &lora, err);
}
