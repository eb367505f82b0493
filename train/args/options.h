/* What a user asks of a training run: a field for each row of flags.def. Names, meanings and
 * defaults are those of the Hugging Face Trainer's arguments. Texts and lists are borrowed. */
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

typedef enum cz_model_dtype {
    CZ_MODEL_DTYPE_FP32 = CZ_FP32,
    CZ_MODEL_DTYPE_BF16 = CZ_BF16,
    CZ_MODEL_DTYPE_FP16 = CZ_FP16,
    CZ_MODEL_DTYPE_AUTO,
} cz_model_dtype;

/* When to log, save or evaluate. */
typedef enum cz_strategy {
    CZ_STRATEGY_NO,
    CZ_STRATEGY_STEPS,
    CZ_STRATEGY_EPOCH,
    CZ_STRATEGY_BEST, /* Only to save: after each evaluation that is the best so far. */
} cz_strategy;

/* Which flags were on the command line. */
typedef struct cz_given_options {
#define FLAG(name, ...) bool name;
#include "train/args/flags.def"
} cz_given_options;

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): a run has one, so it goes by topic. */
typedef struct cz_train_options {
    /* Once settled, a file for which the data set stands in is the very pointer `dataset_name`. */
#define FLAG(name, c_type, ...) c_type name;
#include "train/args/flags.def"

    cz_given_options given;

    bool splits_train_file; /* By --validation_split_percentage. It is then the validation file. */
    bool computes_in_dtype; /* It is --dtype that has set bf16 or fp16. */

    /* These come from a Trainer's run that is resumed. */
    char inherited_scheduler_kwargs[512]; /* The default of lr_scheduler_kwargs, or empty. */
    bool inherits_max_steps;              /* Then max_steps counts steps of that run's batch. */

    bool resumes_8bit_state; /* Then that is the default, in place of fp32. */
} cz_train_options;

#define CZ_ACCELERATE_HINT                                                                         \
    "in accelerate's YAML, num_processes is --nproc, mixed_precision is --bf16 or --fp16, and "    \
    "this writes the rest as ds.json, unless it names a deepspeed_config_file already:\n"          \
    "  python -c \"import json, sys, yaml; c = yaml.safe_load(sys.stdin)['deepspeed_config']; "    \
    "z = {k: {'device': c.get(k + '_device', 'none'), 'nvme_path': c.get(k + '_nvme_path')} "      \
    "for k in ('offload_optimizer', 'offload_param')}; "                                           \
    "print(json.dumps({'zero_optimization': {'stage': c['zero_stage'], **z}, "                     \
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

/* The flag for which a run keeps the tag of its best evaluation, or NULL. */
const char *cz_best_flag(const cz_train_options *options);

/* Refuses --lora_ flags without a rank. Not for an adapter as the model, which has its own. */
cz_status cz_check_lora_has_rank(const cz_train_options *options, cz_error *err);

typedef struct cz_timed_pattern {
    uint64_t step;
    const char *pattern; /* NULL if the text is not STEP:PATTERN, which settling refuses. */
} cz_timed_pattern;

/* Reads a value of --freeze_at or --unfreeze_at. */
cz_timed_pattern cz_read_timed_pattern(const char *text);

/* Sets what other options imply (the do_ flags, eval_strategy), and checks them against each
 * other. Wrong usage gives CZ_ERR_ARGUMENT, with one line for each fault. The only file that it
 * opens is that of --accelerator_config. */
cz_status cz_train_options_settle(cz_train_options *options, cz_error *err);

#endif
