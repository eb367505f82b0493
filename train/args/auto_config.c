#include "train/args/auto_config.h"

#include <math.h>
#include <stdio.h>

#include "train/args/flags.h"

#define MAX_ARGUMENTS sizeof(cz_given_options) /* It has a byte for each flag. */
#define MAX_NAME_NBYTES 64

typedef struct run_shape {
    size_t n_ranks;
    size_t total_steps;
} run_shape;

cz_status cz_config_of_options(const cz_train_options *options, cz_config **out, cz_error *err)
{
    static const char without_file[] =
        "{\"zero_optimization\": {\"stage\": \"auto\"}, \"gradient_clipping\": \"auto\"}";
    return options->deepspeed ? cz_config_load(options->deepspeed, out, err)
                              : cz_config_parse(without_file, out, err);
}

size_t cz_steps_of(double steps_or_fraction, size_t total_steps)
{
    return (size_t)(steps_or_fraction < 1 ? ceil(steps_or_fraction * (double)total_steps)
                                          : steps_or_fraction);
}

static cz_config_argument read_flag(const cz_train_options *options, const cz_flag *flag)
{
    const void *field = (const char *)options + flag->offset;
    cz_config_argument argument = {
        .key = flag->config_key,
        .given = *(const bool *)((const char *)options + flag->given_offset),
    };
    if (flag->type == CZ_FLAG_BOOLEAN)
        argument.value = *(const bool *)field;
    else if (flag->type == CZ_FLAG_COUNT)
        argument.value = (double)*(const size_t *)field;
    else if (flag->type == CZ_FLAG_INTEGER)
        argument.value = (double)*(const int64_t *)field;
    else if (flag->type == CZ_FLAG_NUMBER)
        argument.value = *(const double *)field;
    else if (flag->type == CZ_FLAG_CHOICE)
        argument.text = flag->choices[*(const int *)field];
    else if (flag->type == CZ_FLAG_TEXT)
        argument.text = *(const char *const *)field;
    return argument;
}

/* As in the Trainer, --warmup_steps wins over --warmup_ratio. */
static bool convert_warmup(const cz_train_options *options, bool is_ratio, size_t total_steps,
                           cz_config_argument *argument)
{
    const bool goes_by_ratio =
        options->warmup_steps == 0 && (options->given.warmup_ratio || options->warmup_ratio > 0);
    const bool is_fraction = argument->value > 0 && (is_ratio || argument->value < 1);
    if (is_ratio != goes_by_ratio || (is_fraction && total_steps == CZ_UNKNOWN_LENGTH))
        return false;
    argument->value =
        is_fraction ? ceil(argument->value * (double)total_steps) : floor(argument->value);
    return true;
}

/* --max_steps wins over --num_train_epochs. It counts as given even if it was inherited. */
static bool convert_length(const cz_train_options *options, bool is_max_steps, size_t total_steps,
                           cz_config_argument *argument)
{
    argument->value = (double)total_steps;
    argument->given = argument->given || is_max_steps;
    return total_steps != CZ_UNKNOWN_LENGTH && is_max_steps == (options->max_steps > 0);
}

/* For the flags whose key does not take their value as it is. False leaves the flag out. */
static bool convert(const cz_train_options *options, const cz_flag *flag, run_shape run,
                    cz_config_argument *argument)
{
    const void *field = (const char *)options + flag->offset;
    if (field == &options->warmup_steps || field == &options->warmup_ratio)
        return convert_warmup(options, field == &options->warmup_ratio, run.total_steps, argument);
    if (field == &options->max_steps || field == &options->num_train_epochs)
        return convert_length(options, field == &options->max_steps, run.total_steps, argument);
    if (field == &options->per_device_train_batch_size && options->split_batches)
        argument->value /= (double)run.n_ranks;
    if (options->computes_in_dtype && field == &options->bf16 && options->bf16)
        argument->name = "--dtype bfloat16";
    if (options->computes_in_dtype && field == &options->fp16 && options->fp16)
        argument->name = "--dtype float16";
    if (field == &options->lr_scheduler_kwargs && !argument->text &&
        *options->inherited_scheduler_kwargs) {
        argument->name = "the Trainer's lr_scheduler_kwargs";
        argument->text = options->inherited_scheduler_kwargs;
    }
    return flag->type != CZ_FLAG_TEXT || argument->text;
}

cz_status cz_fill_from_options(cz_config *config, const cz_train_options *options, size_t n_ranks,
                               size_t total_steps, cz_error *err)
{
    if (options->split_batches && options->per_device_train_batch_size % n_ranks != 0)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "split_batches cannot divide a batch of %zu among %zu ranks; make "
                       "--per_device_train_batch_size a multiple of the ranks",
                       options->per_device_train_batch_size, n_ranks);

    cz_config_argument arguments[MAX_ARGUMENTS];
    char names[MAX_ARGUMENTS][MAX_NAME_NBYTES];
    size_t count = 0;
    for (size_t i = 0; i < cz_train_command.n_flags; i++) {
        const cz_flag *flag = &cz_train_command.flags[i];
        if (!flag->config_key)
            continue;
        snprintf(names[count], sizeof names[count], "--%s", flag->name);
        arguments[count] = read_flag(options, flag);
        arguments[count].name = names[count];
        if (convert(options, flag, (run_shape){n_ranks, total_steps}, &arguments[count]))
            count++;
    }
    cz_fill_options fill = CZ_FILL_OPTIONS_INIT;
    fill.arguments = arguments;
    fill.n_arguments = count;
    fill.n_ranks = n_ranks;
    return cz_config_fill_auto(config, &fill, err);
}
