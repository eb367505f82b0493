/* zero_plan: what a zero_train command would take, in each stage and offload. */
#include <errno.h>
#include <string.h>

#include "core/comm/comm.h"
#include "core/files.h"
#include "tools/cli/console.h"
#include "tools/cli/help.h"
#include "tools/zero_plan/report.h"
#include "train/args/flags.h"

typedef struct request {
    cz_train_options options;
    size_t n_ranks;
    size_t gpu_nbytes;
    bool json;
} request;

static const cz_flag own_flags[] = {
    {.name = "Planning", .type = CZ_FLAG_HEADING},
    {"ranks", CZ_FLAG_COUNT, offsetof(request, n_ranks), "N", .min = 1, .max = CZ_MAX_RANKS,
     .help = "The ranks on all machines together (default: --nproc, or 1)."},
    {"gpu_memory", CZ_FLAG_BYTES, offsetof(request, gpu_nbytes), "SIZE", .min = 1,
     .help = "Plan for this much free memory on each GPU, such as 24GB or 80GiB, and mark what "
             "fits."},
    {"json", CZ_FLAG_BOOLEAN, offsetof(request, json), .help = "Print JSON, in bytes."},
};

/* `flags` has room for CZ_MAX_FLAGS. */
static cz_command make_command(cz_flag *flags)
{
    const size_t n_own = CZ_LENGTH(own_flags);
    const size_t n_shared = cz_min(cz_train_command.n_flags, CZ_MAX_FLAGS - n_own);
    memcpy(flags, own_flags, sizeof own_flags);
    memcpy(flags + n_own, cz_train_command.flags, n_shared * sizeof *flags);
    return (cz_command){
        .name = "zero_plan",
        .usage = "--model_name_or_path MODEL [zero_train's flags] [--gpu_memory SIZE] [--json]",
        .summary = "Shows the memory that a rank of zero_train needs in each stage and offload, "
                   "and with 8-bit state, from the model's configs alone. It plans for GPUs, and "
                   "needs none, unless "
                   "--device cpu is given.",
        .examples = "  What fits on two 24 GB cards:\n"
                    "    zero_plan --model_name_or_path my-large-model --bf16 --nproc 2 "
                    "\\\n"
                    "        --per_device_train_batch_size 2 --gpu_memory 24GB\n"
                    "  64 ranks on several machines, with only the biases trained:\n"
                    "    zero_plan --config_name config.json --ranks 64 --train_only '*.bias' "
                    "--json\n",
        .flags = flags,
        .n_flags = n_own + cz_train_command.n_flags,
    };
}

/* No data is read, so a file that is not given is taken to be there. */
static cz_status settle(request *wanted, cz_error *err)
{
    cz_train_options *options = &wanted->options;
    const bool asks_for_other =
        options->do_eval || options->do_predict || options->validation_file || options->test_file;
    if (!options->train_file && (options->do_train || !asks_for_other))
        options->train_file = "data";
    if (!options->test_file && options->do_predict)
        options->test_file = "data";
    if (!options->validation_file && (options->do_eval || options->eval_strategy != CZ_STRATEGY_NO))
        options->validation_file = "data";
    CZ_TRY(cz_train_options_settle(options, err));

    if (wanted->n_ranks == 0)
        wanted->n_ranks = cz_max(options->nproc, 1);
    if (wanted->n_ranks < options->nproc)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "--ranks is %zu, but --nproc puts %zu on one machine; drop one of them",
                       wanted->n_ranks, options->nproc);
    if (wanted->gpu_nbytes > 0 && options->device == CZ_USE_CPU)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "--gpu_memory is for GPUs, but --device is cpu; drop one of them");
    return CZ_OK;
}

static cz_status plan(const request *wanted, cz_console *console, cz_error *err)
{
    const cz_train_options *options = &wanted->options;
    const cz_log log = cz_console_log(console);
    cz_forecast forecast;
    if (options->resume_from_checkpoint)
        cz_log_message(&log, CZ_LOG_WARNING,
                       "the checkpoint is not read, so this is the plan of a run from its start; "
                       "give the flags that the resumed run would inherit");
    CZ_TRY(cz_forecast_make(options, wanted->n_ranks, wanted->gpu_nbytes, &log, &forecast, err));
    cz_console_finish(console);
    if (wanted->json)
        cz_forecast_print_json(&forecast, wanted->gpu_nbytes);
    else
        cz_forecast_print(&forecast, wanted->gpu_nbytes);
    return cz_errno_status(fflush(stdout) == 0 ? 0 : errno, "write", "the plan", err);
}

int main(int argc, char **argv)
{
    cz_console console = cz_console_start("zero_plan");
    cz_flag flags[CZ_MAX_FLAGS];
    const cz_command command = make_command(flags);
    request wanted = {.options = cz_train_options_default()};
    cz_args args;
    cz_error err;

    int exit_status = CZ_EXIT_DONE;
    if (cz_args_parse(&command, argc, argv, &wanted, &args, &err) != CZ_OK ||
        (args.intent == CZ_INTENT_RUN && settle(&wanted, &err) != CZ_OK))
        exit_status = CZ_EXIT_USAGE;
    else if (args.intent != CZ_INTENT_RUN)
        cz_args_answer(&args, stdout);
    else if (plan(&wanted, &console, &err) != CZ_OK)
        exit_status = CZ_EXIT_FAILED;
    if (exit_status != CZ_EXIT_DONE)
        cz_console_error(&console, err.message);
    cz_args_clear(&args);
    return exit_status;
}
