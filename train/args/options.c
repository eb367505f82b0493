#include "train/args/options.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/hf/lora/adapter.h"
#include "core/files.h"
#include "core/folders.h"
#include "core/text.h"
#include "train/args/accelerator.h"
#include "zero/config/notes.h"

#define MAX_STEP_DIGITS 15

cz_timed_pattern cz_read_timed_pattern(const char *text)
{
    const size_t n_digits = strspn(text, "0123456789");
    if (n_digits == 0 || n_digits > MAX_STEP_DIGITS || text[n_digits] != ':' || !text[n_digits + 1])
        return (cz_timed_pattern){0};
    return (cz_timed_pattern){strtoull(text, NULL, 10), text + n_digits + 1};
}

const char *cz_best_flag(const cz_train_options *options)
{
    if (options->load_best_model_at_end)
        return "--load_best_model_at_end";
    return options->save_strategy == CZ_STRATEGY_BEST ? "--save_strategy best" : NULL;
}

bool cz_reports_to_tensorboard(const cz_train_options *options)
{
    for (const char *const *name = options->report_to; name && *name; name++) {
        if (strcmp(*name, "tensorboard") == 0 || strcmp(*name, "all") == 0)
            return true;
    }
    return false;
}

/* The data set stands in for each file that the run needs and lacks. */
static void use_dataset(cz_train_options *options)
{
    const cz_given_options *given = &options->given;
    const bool evaluates = options->do_eval || options->eval_strategy != CZ_STRATEGY_NO ||
                           options->eval_on_start || (given->eval_steps && !given->eval_strategy) ||
                           (options->dataset_test_split && !options->do_predict);
    const bool only_scores = !options->do_train && (options->do_eval || options->do_predict);
    const bool splits = options->validation_split_percentage > 0;
    if (!options->train_file && (!only_scores || splits))
        options->train_file = options->dataset_name;
    if (!options->validation_file && evaluates && !splits)
        options->validation_file = options->dataset_name;
    if (!options->test_file && options->do_predict)
        options->test_file = options->dataset_name;
}

static void set_implied(cz_train_options *options)
{
    const cz_given_options *given = &options->given;
    if (options->dataset_name)
        use_dataset(options);
    if (options->validation_split_percentage > 0 && !options->validation_file) {
        options->splits_train_file = true;
        options->validation_file = options->train_file;
    }
    /* In TRL this one flag has the whole row learnt. */
    if (!options->completion_only_loss && !given->assistant_only_loss)
        options->assistant_only_loss = false;
    /* "--do_eval false" rules out evaluation, but does not say what to do instead. */
    if (!options->do_train && !options->do_eval && !options->do_predict) {
        options->do_predict = options->test_file && !given->do_predict;
        options->do_train = options->train_file && !given->do_train;
        options->do_eval = options->validation_file && !given->do_eval;
    }
    if (given->eval_steps && !given->eval_strategy && options->validation_file)
        options->eval_strategy = CZ_STRATEGY_STEPS;
    if (!given->eval_steps)
        options->eval_steps = options->logging_steps;
    if ((options->eval_strategy != CZ_STRATEGY_NO || options->eval_on_start) && !given->do_eval)
        options->do_eval = true;
    if (options->use_cpu && options->device == CZ_USE_ANY_DEVICE)
        options->device = CZ_USE_CPU;
}

static void apply_trl_defaults(cz_train_options *options)
{
    const cz_given_options *given = &options->given;
    if (!options->use_peft)
        return;
    options->lora_r = given->lora_r ? options->lora_r : 16;
    options->lora_alpha = given->lora_alpha ? options->lora_alpha : 32;
    options->lora_dropout = given->lora_dropout ? options->lora_dropout : 0.05;
}

/* A model that transformers loads in 16 bits computes in them, unless it is autocast. */
static void apply_dtype(cz_train_options *options)
{
    if (options->bf16 || options->fp16)
        return;
    if (options->dtype == CZ_MODEL_DTYPE_BF16)
        options->bf16 = options->given.bf16 = true;
    if (options->dtype == CZ_MODEL_DTYPE_FP16)
        options->fp16 = options->given.fp16 = true;
    options->computes_in_dtype = options->bf16 || options->fp16;
}

static void require(cz_notes *faults, bool holds, const char *message)
{
    if (!holds)
        cz_notes_add(faults, CZ_ERR_ARGUMENT, "%s", message);
}

static void check_inputs(const cz_train_options *options, cz_notes *faults)
{
    require(faults, options->model_name_or_path || options->config_name,
            "there is no model; give a folder or a hub id as --model_name_or_path, or as "
            "--config_name to start from random weights");
    require(faults, !options->model_name_or_path || !options->config_name,
            "--model_name_or_path starts from a model's weights, and --config_name from random "
            "ones; drop one of them");
    require(faults, !options->exclude_frozen_parameters || !options->config_name,
            "--exclude_frozen_parameters would lose the random weights of --config_name, which no "
            "file holds; drop it");
    require(faults, options->do_train || options->do_eval || options->do_predict,
            "there is nothing to do; give --train_file or --dataset_name to train, "
            "--validation_file to evaluate, or --test_file to predict");
    require(faults,
            !options->config_name || !options->do_predict || options->do_train ||
                options->resume_from_checkpoint,
            "--config_name has random weights, whose predictions mean nothing; give a trained "
            "model as --model_name_or_path");
    require(faults, !options->do_predict || options->test_file,
            "--do_predict needs data; give --test_file");
    require(faults, !options->do_train || options->train_file,
            "--do_train needs data; give --train_file");
    require(faults, !options->do_eval || options->validation_file,
            "evaluation needs data; give --validation_file or --validation_split_percentage, or "
            "drop --do_eval and --eval_strategy");
    require(faults, options->do_eval || options->eval_strategy == CZ_STRATEGY_NO,
            "--do_eval is false, but --eval_strategy or --eval_steps asks for evaluation; drop one "
            "of them");
}

static void check_preparing(const cz_train_options *options, cz_notes *faults)
{
    const cz_given_options *given = &options->given;
    require(faults, !options->dataset_name || !given->train_file,
            "--dataset_name and --train_file both name the data to train on; drop one of them");
    require(faults,
            options->dataset_name || !(given->dataset_config || given->dataset_revision ||
                                       given->dataset_train_split || given->dataset_test_split),
            "the flags for a data set's config, revision and splits need --dataset_name; add it");
    require(faults, !options->output_file || (options->prepare_only && options->do_train),
            "--output_file is where `czero prepare` writes the rows to train on; for a run's "
            "results, give --output_dir");
}

bool cz_words_next(cz_words *words)
{
    const char *rest = words->text ? words->text + words->length : "";
    for (rest += strspn(rest, ", "); !*rest; rest += strspn(rest, ", ")) {
        if (!words->values || !*words->values)
            return false;
        rest = *words->values++;
    }
    words->text = rest;
    words->length = strcspn(rest, ", ");
    return true;
}

static void settle_pipeline(cz_train_options *options, cz_notes *faults)
{
    size_t n_starts = 0;
    for (cz_words words = {.values = options->pipeline_split}; cz_words_next(&words);)
        n_starts++;
    if (options->pipeline_stages == 0)
        options->pipeline_stages = n_starts + 1;
    if (n_starts > 0 && n_starts + 1 != options->pipeline_stages)
        cz_notes_add(faults, CZ_ERR_ARGUMENT,
                     "--pipeline_split makes %zu stages, but --pipeline_stages is %zu; name the "
                     "first layer of each pipeline stage after the first",
                     n_starts + 1, options->pipeline_stages);
    if (options->pipeline_stages > 1 && options->merged_micro_batches > 1)
        cz_notes_add(faults, CZ_ERR_ARGUMENT,
                     "--merged_micro_batches is %zu, but a pipeline runs them one by one; drop it, "
                     "or raise --per_device_train_batch_size",
                     options->merged_micro_batches);
}

static void check_method(const cz_train_options *options, cz_notes *faults)
{
    const char *optim = options->optim;
    if (optim && !cz_starts_with(optim, "adamw_") && !cz_starts_with(optim, "paged_adamw_"))
        cz_notes_add(faults, CZ_ERR_ARGUMENT,
                     "--optim %.200s is not supported; the optimizer is AdamW, so give adamw_torch "
                     "or adamw_8bit",
                     optim);
    require(faults, !options->use_cpu || options->device == CZ_USE_CPU,
            "--use_cpu and --device cuda exclude each other; drop one of them");
}

cz_status cz_check_lora_has_rank(const cz_train_options *options, cz_error *err)
{
    const cz_given_options *given = &options->given;
    const bool sets_lora = given->lora_alpha || given->lora_dropout || given->lora_target_modules ||
                           given->lora_modules_to_save || options->use_rslora;
    if (sets_lora && options->lora_r == 0)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "the --lora_ flags need a rank; add --lora_r, such as 8, or --use_peft");
    return CZ_OK;
}

/* What a model of the hub is shows only once it is fetched. */
static bool may_be_adapter(const char *model)
{
    const cz_fs *fs = cz_system_fs();
    return model &&
           (!cz_is_folder(fs, model) || cz_is_file(fs, cz_path_in(model, CZ_ADAPTER_CONFIG).text));
}

static void check_lora(const cz_train_options *options, cz_notes *faults)
{
    const cz_given_options *given = &options->given;
    require(faults, !given->use_peft || options->use_peft == (options->lora_r > 0),
            "--use_peft and --lora_r disagree on whether to train adapters; drop one of them");
    cz_error err;
    if (!may_be_adapter(options->model_name_or_path))
        require(faults, cz_check_lora_has_rank(options, &err) == CZ_OK, err.message);
    require(faults, options->lora_r == 0 || options->do_train || options->resume_from_checkpoint,
            "without training, a new adapter would score as its base does; drop --lora_r and "
            "--use_peft, "
            "and give a trained adapter's folder as --model_name_or_path");
    require(faults, options->lora_dropout < 1, "--lora_dropout is 1; give less, such as 0.05");
    require(faults, options->lora_alpha > 0, "--lora_alpha is 0; give more, such as the rank");
}

static void check_best(const cz_train_options *options, cz_notes *faults)
{
    if (!cz_best_flag(options) || !options->do_train)
        return;
    if (options->eval_strategy == CZ_STRATEGY_NO)
        cz_notes_add(faults, CZ_ERR_ARGUMENT,
                     "%s needs evaluations on the way; add --eval_strategy epoch, or --eval_steps",
                     cz_best_flag(options));
    if (!options->load_best_model_at_end)
        return;
    require(faults, options->save_strategy != CZ_STRATEGY_NO,
            "--load_best_model_at_end needs checkpoints; drop --save_strategy no");
    require(faults, !options->exclude_frozen_parameters || !options->unfreeze_at,
            "--load_best_model_at_end could not bring back a weight that was excluded and then "
            "unfrozen; drop --exclude_frozen_parameters");
}

static void check_timed_patterns(cz_notes *faults, const char *flag, const char *const *values)
{
    for (; values && *values; values++) {
        if (!cz_read_timed_pattern(*values).pattern)
            cz_notes_add(faults, CZ_ERR_ARGUMENT,
                         "%s is '%.200s'; give a whole number of steps, a colon and a pattern, as "
                         "in '100:transformer.wte.*'",
                         flag, *values);
    }
}

static void check_steps(cz_notes *faults, const char *flag, double steps)
{
    if (steps > 1 && steps != floor(steps))
        cz_notes_add(faults, CZ_ERR_ARGUMENT,
                     "%s is %s; give a whole number of steps, or a share of the run below 1", flag,
                     cz_double_text(steps).text);
}

static void check_numbers(const cz_train_options *options, cz_notes *faults)
{
    require(faults, !options->bf16 || !options->fp16,
            "--bf16 and --fp16 exclude each other; drop one of them");
    require(faults, options->max_steps != 0,
            "--max_steps is 0; give 1 or more, or -1 to go by --num_train_epochs");
    require(faults, options->max_steps > 0 || options->num_train_epochs > 0 || !options->do_train,
            "--num_train_epochs is 0; give more, such as 1 or 0.5");
    require(faults, options->logging_strategy != CZ_STRATEGY_STEPS || options->logging_steps > 0,
            "--logging_steps is 0; give more, or use --logging_strategy no");
    require(faults, options->eval_strategy != CZ_STRATEGY_STEPS || options->eval_steps > 0,
            "--eval_steps is 0; give more, or use --eval_strategy no");
    check_steps(faults, "--warmup_steps", options->warmup_steps);
    check_steps(faults, "--logging_steps", options->logging_steps);
    check_steps(faults, "--save_steps", options->save_steps);
    if (options->given.eval_steps)
        check_steps(faults, "--eval_steps", options->eval_steps);
}

cz_status cz_train_options_settle(cz_train_options *options, cz_error *err)
{
    const char *config = options->deepspeed ? options->deepspeed : "";
    if (cz_ends_with(config, ".yaml") || cz_ends_with(config, ".yml"))
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "--deepspeed takes a JSON config, not YAML; " CZ_ACCELERATE_HINT);
    set_implied(options);
    apply_trl_defaults(options);
    apply_dtype(options);
    cz_notes faults = {0};
    check_inputs(options, &faults);
    check_preparing(options, &faults);
    settle_pipeline(options, &faults);
    cz_accelerator_settle(options, &faults);
    check_method(options, &faults);
    check_lora(options, &faults);
    check_best(options, &faults);
    check_numbers(options, &faults);
    check_timed_patterns(&faults, "--freeze_at", options->freeze_at);
    check_timed_patterns(&faults, "--unfreeze_at", options->unfreeze_at);
    return cz_notes_raise(&faults, err);
}
