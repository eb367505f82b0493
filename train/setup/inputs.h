/* What a run starts from:
 *
 *     inputs.c       the model's config and weights     task.c      the task, labels and tensors
 *     examples.c     the data                           lora_settings.c   LoRA's settings
 *
 * output/model_files.c gathers the files that go with the weights. */
#ifndef CZ_TRAIN_SETUP_INPUTS_H
#define CZ_TRAIN_SETUP_INPUTS_H

#include <czero/ckpt.h>
#include <czero/comm.h>
#include <czero/params.h>

#include "ckpt/hf/folder/model_files.h"
#include "train/data/dataset.h"
#include "train/output/sentence.h"
#include "train/setup/source_adapter.h"
#include "train/setup/split.h"

#define CZ_MODEL_WEIGHTS_NAME "model.safetensors"
#define CZ_N_DATA_FILES 3

/* Start it with the first three fields, and clear it also after a failure. */
typedef struct cz_inputs {
    const cz_train_options *options;
    cz_comm *comm;
    const cz_log *log;

    cz_ckpt *resumed; /* Borrowed, or NULL. */
    cz_source_adapter adapter;
    cz_repo *model_repo;     /* If the model is an adapter, its base. */
    cz_repo *tokenizer_repo; /* Only from --tokenizer_name, or an adapter that has one. */
    cz_tokenizer *tokenizer; /* Only while the data is read. */
    cz_string chat_template; /* That of --chat_template_path, if it is given. */
    /* On rank 0, what goes with the weights into tags and the output folder. They are held in
     * memory, since the run may prune or replace the folder that they came from. */
    cz_model_files files;

    const char *config_path;
    cz_model_config config;
    cz_sentence_model sentence;
    cz_names labels;       /* Of classification, by number. */
    bool labels_are_fixed; /* The data cannot replace them. */
    bool has_other_labels; /* Than the model's classifier, and as many. */
    cz_names lora_targets; /* These two have a NULL after the last. */
    cz_names lora_copies;
    cz_model_tensors tensors; /* Frozen as in the phase that was entered last. */
    cz_freezing freezing;
    size_t phase;
    cz_split split;
    /* For each of the next three, the JSON Lines that its source has become, or NULL. */
    char *converted_paths[CZ_N_DATA_FILES];
    cz_dataset *train_data; /* Each is NULL if the run has no use for it. */
    cz_dataset *eval_data;
    cz_dataset *test_data;
    cz_table *weights;
    cz_ckpt *foreign; /* A checkpoint of DeepSpeed's, which then stands in for `weights`. */
} cz_inputs;

/* In place of cz_inputs_load(), on one rank: the config, the tensors and their phases, for the task
 * that the flags or the model suggest. It reads no data, tokenizer or weights. */
cz_status cz_inputs_load_model(cz_inputs *inputs, cz_error *err);

/* These two are collective. The weights come last, so that mistakes show before their download. A
 * run that is `resumed` keeps that checkpoint's task, labels and adapter. */
cz_status cz_inputs_load(cz_inputs *inputs, cz_ckpt *resumed, cz_error *err);
/* The table of a `foreign` checkpoint, unless NULL, gets the model's names and what it lacks. */
cz_status cz_inputs_open_weights(cz_inputs *inputs, cz_ckpt *foreign, cz_error *err);
/* On rank 0 of a resumed run: the weights of --model_name_or_path, under the model's names, or NULL
 * if it has none and needs none. */
cz_status cz_inputs_open_base(cz_inputs *inputs, cz_table **out, cz_error *err);
void cz_inputs_clear(cz_inputs *inputs);

void cz_inputs_enter_phase(cz_inputs *inputs, size_t phase);

/* Declares the tensors in the Trainer's two groups: with weight decay, and without, and puts
 * their units on the pipeline's stages. The caller destroys `*out`, also after a failure. */
cz_status cz_inputs_declare(const cz_inputs *inputs, bool decay_all, cz_params **out,
                            cz_error *err);

/* The most tokens that a row of a batch may have. */
cz_status cz_inputs_row_limit(const cz_inputs *inputs, size_t *out, cz_error *err);

/* The steps of loading, in order. */

static inline cz_repo *cz_inputs_tokenizer_repo(const cz_inputs *inputs)
{
    return inputs->tokenizer_repo ? inputs->tokenizer_repo : inputs->model_repo;
}

/* An adapter's repo if that has the file, and else the model's. */
static inline cz_status cz_inputs_repo_of(const cz_inputs *inputs, const char *file, cz_repo **out,
                                          cz_error *err)
{
    const char *path = NULL;
    if (inputs->adapter.repo)
        CZ_TRY(cz_repo_find(inputs->adapter.repo, file, &path, err));
    *out = path ? inputs->adapter.repo : inputs->model_repo;
    return CZ_OK;
}

/* task.c. Settles `config.task`, and the labels that the model or the checkpoint has. Without
 * `asks_data` it opens no data file. */
cz_status cz_inputs_choose_task(cz_inputs *inputs, bool asks_data, cz_error *err);
/* lora_settings.c. Settles `config.lora`, once the task is known. */
cz_status cz_inputs_set_lora(cz_inputs *inputs, cz_error *err);
/* task.c. Lists the tensors for the task and the labels so far, and chooses the frozen ones. */
cz_status cz_inputs_list_tensors(cz_inputs *inputs, const cz_log *log, cz_error *err);
/* model_files.c. Fetches the tokenizer's files. */
cz_status cz_inputs_fetch_tokenizer(cz_inputs *inputs, cz_error *err);
/* examples.c. Reads --chat_template_path, which replaces the template among those files. */
cz_status cz_inputs_fetch_chat_template(cz_inputs *inputs, cz_error *err);
/* examples.c. Has Parquet, Arrow and a data set's splits converted, on the first call. */
cz_status cz_inputs_convert_data(cz_inputs *inputs, cz_error *err);
/* examples.c. The task that the columns of the run's first file suggest. */
cz_status cz_inputs_find_task(cz_inputs *inputs, cz_train_task *out, cz_error *err);
/* examples.c. Opens it on the first call. */
cz_status cz_inputs_get_tokenizer(cz_inputs *inputs, cz_tokenizer **out, cz_error *err);
/* examples.c. Collective: loads the files. The first settles the labels. */
cz_status cz_inputs_load_data(cz_inputs *inputs, cz_error *err);
/* model_files.c. On rank 0: completes `files`. */
cz_status cz_inputs_attach(cz_inputs *inputs, cz_error *err);

#endif
