/* What a user asks of a training run. Names, meanings and defaults are those of the Hugging Face
 * Trainer's arguments. Texts and lists are borrowed, and NULL when not given. */
#ifndef CZ_TRAIN_ARGS_OPTIONS_H
#define CZ_TRAIN_ARGS_OPTIONS_H

#include "core/error.h"
#include "optim/schedule.h"
#include "train/task.h"

typedef enum cz_device_choice {
    CZ_USE_ANY_DEVICE,
    CZ_USE_CPU,
    CZ_USE_CUDA,
} cz_device_choice;

/* When to log, save or evaluate. */
typedef enum cz_strategy {
    CZ_STRATEGY_NO,
    CZ_STRATEGY_STEPS,
    CZ_STRATEGY_EPOCH,
} cz_strategy;

/* The options for which it matters whether the user chose the value. */
typedef struct cz_given_options {
    bool do_train;
    bool do_eval;
    bool do_predict;
    bool greater_is_better;
    bool lora_settings; /* Any of them but the rank. */
    bool packing;
    bool dataloader_drop_last;
    bool zero_stage;
    bool bf16;
    bool fp16;
    bool per_device_train_batch_size;
    bool gradient_accumulation_steps;
    bool learning_rate;
    bool weight_decay;
    bool adam_beta1;
    bool adam_beta2;
    bool adam_epsilon;
    bool max_grad_norm;
    bool lr_scheduler_type;
    bool warmup_steps;
    bool warmup_ratio;
    bool num_train_epochs;
    bool logging_steps;
    bool save_steps;
    bool save_dtype;
    bool eval_strategy;
    bool eval_steps;
} cz_given_options;

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): a run has one, so it goes by topic. */
typedef struct cz_train_options {
    const char *model_name_or_path; /* Exactly one of these two is set. */
    const char *config_name;
    const char *tokenizer_name;
    const char *model_revision;
    const char *const *freeze; /* Patterns, and then NULL. */
    const char *const *train_only;
    const char *const *freeze_at; /* Each is STEP:PATTERN. */
    const char *const *unfreeze_at;
    size_t lora_r; /* 0: no LoRA. */
    double lora_alpha;
    double lora_dropout;
    const char *const *lora_target_modules; /* Each may list several, with commas between. */

    const char *train_file;
    const char *validation_file;
    const char *test_file;
    const char *dataset_text_field;
    const char *text_columns; /* One name, or two with a comma between. */
    const char *label_column;
    double score_max; /* 0: not given. */
    double mlm_probability;
    size_t max_train_samples; /* These three are 0 for all. */
    size_t max_eval_samples;
    size_t max_predict_samples;
    size_t max_seq_length; /* 0: 1,024, or the model's limit if that is less. */
    size_t seed;
    cz_train_task task; /* Undecided unless given. */
    bool do_train;
    bool do_eval;
    bool do_predict;
    bool packing;
    bool shuffle;

    size_t nproc;                      /* 0: start no ranks, as under mpirun or alone. */
    size_t pipeline_stages;            /* 0: one more than `pipeline_split` has names. */
    const char *const *pipeline_split; /* Each may list several, with commas between. */
    size_t per_device_eval_batch_size;
    cz_device_choice device;
    bool use_cpu; /* Settles into `device`. */
    bool gradient_checkpointing;
    bool split_batches;             /* The ranks share per_device_train_batch_size. */
    const char *accelerator_config; /* A JSON object or file. Settles into `split_batches`. */

    /* The recipe only checks that these ask for what the run does anyway. */
    bool average_tokens_across_devices;
    bool bf16_full_eval;
    bool fp16_full_eval;

    /* The config may overrule these, so read them from the recipe. */
    bool bf16;
    bool fp16;
    bool dataloader_drop_last;
    const char *deepspeed;
    const char *optim;
    size_t zero_stage;
    size_t per_device_train_batch_size;
    size_t gradient_accumulation_steps;
    double learning_rate;
    double weight_decay;
    double adam_beta1;
    double adam_beta2;
    double adam_epsilon;
    double max_grad_norm;
    cz_schedule_type lr_scheduler_type;
    const char *lr_scheduler_kwargs;      /* A JSON object. */
    char inherited_scheduler_kwargs[512]; /* Its default, from a Trainer's run; or empty. */

    /* The recipe turns these into steps. A number of steps below 1 is a share of the run. */
    cz_strategy logging_strategy;
    cz_strategy save_strategy;
    cz_strategy eval_strategy;
    double logging_steps;
    double save_steps;
    double eval_steps; /* Unless given, logging_steps. */
    double warmup_steps;
    double warmup_ratio;
    double num_train_epochs;
    int64_t max_steps;       /* -1: go by the epochs. */
    bool inherits_max_steps; /* From a Trainer's run, and so counts steps of that run's batch. */

    const char *output_dir;
    const char *resume_from_checkpoint; /* A folder, or "auto". */
    size_t save_total_limit;            /* 0: keep all. */
    cz_dtype save_dtype;                /* Unless given, the source model's type. */
    bool background_save;
    bool exclude_frozen_parameters;
    bool overwrite_output_dir;
    bool ignore_data_skip;
    bool save_only_model;
    bool logging_first_step;
    const char *const *report_to; /* Names, and then NULL. */
    const char *logging_dir;

    bool eval_on_start;
    bool load_best_model_at_end;
    bool greater_is_better;
    const char *metric_for_best_model;

    cz_given_options given;
} cz_train_options;

#define CZ_ACCELERATE_HINT                                                                         \
    "in accelerate's YAML, num_processes is --nproc, mixed_precision is --bf16 or --fp16, and "    \
    "this writes the rest as ds.json, unless it names a deepspeed_config_file already:\n"          \
    "  python -c \"import json, sys, yaml; c = yaml.safe_load(sys.stdin)['deepspeed_config']; "    \
    "z = {k: {'device': c.get(k + '_device', 'none')} for k in ('offload_optimizer', "             \
    "'offload_param')}; print(json.dumps({'zero_optimization': {'stage': c['zero_stage'], **z}, "  \
    "**{k: c[k] for k in ('gradient_accumulation_steps', 'gradient_clipping') if k in c}}))\" "    \
    "< FILE.yaml > ds.json"

/* Goes through the words of a list flag's values, which commas and spaces separate. */
typedef struct cz_words {
    const char *const *values; /* Start with only this set. It may be NULL. */
    const char *text;
    size_t length;
} cz_words;

bool cz_words_next(cz_words *words);

/* Whether --report_to asks for TensorBoard's files. */
bool cz_reports_to_tensorboard(const cz_train_options *options);

typedef struct cz_timed_pattern {
    uint64_t step;
    const char *pattern; /* NULL if the text is not STEP:PATTERN. Settled options have none such. */
} cz_timed_pattern;

cz_timed_pattern cz_read_change(const char *text);

cz_train_options cz_train_options_default(void);

/* Sets what other options imply (the do_ flags, eval_strategy), and checks them against each
 * other. Wrong usage gives CZ_ERR_ARGUMENT, with one line for each fault. The only file that it
 * opens is that of --accelerator_config. */
cz_status cz_train_options_settle(cz_train_options *options, cz_error *err);

#endif
