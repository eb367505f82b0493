/* zero_train: fine-tunes a model under ZeRO. */
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>

#include "core/comm/launcher.h"
#include "core/system.h"
#include "core/text.h"
#include "tools/cli/console.h"
#include "tools/cli/help.h"
#include "tools/zero_train/launch.h"
#include "tools/zero_train/parent_socket.h"
#include "tools/zero_train/signals.h"
#include "tools/zero_train/task_count.h"
#include "tools/zero_train/world.h"
#include "train/args/flags.h"
#include "train/loop/prepare_only.h"
#include "train/loop/trainer.h"
#include "train/output/output.h"

#define NAME_COLUMNS 18

static void print_metrics(const char *prefix, const cz_metrics *metrics)
{
    for (size_t i = 0; i < metrics->count; i++) {
        const int width = printf("%s_%s:", prefix, metrics->items[i].name);
        printf("%*s %.4f\n", width < NAME_COLUMNS ? NAME_COLUMNS - width : 0, "",
               metrics->items[i].value);
    }
}

static void print_path(const char *name, const char *folder, const char *rest)
{
    printf("%-*s ", NAME_COLUMNS, name);
    cz_print_harmless(stdout, folder);
    puts(rest);
}

static void print_result(const cz_train_options *options, const cz_train_result *result)
{
    if (options->do_train)
        printf("%-*s %" PRIu64 "\n", NAME_COLUMNS, "steps:", result->n_steps);
    if (!isnan(result->first_loss))
        printf("%-*s %.4f in the first step, %.4f in the last\n", NAME_COLUMNS,
               "loss:", result->first_loss, result->last_loss);
    if (result->model_step != result->n_steps)
        printf("%-*s %" PRIu64 "\n", NAME_COLUMNS, "best step:", result->model_step);
    print_metrics("eval", &result->eval);
    print_metrics("predict", &result->test);
    printf("%-*s %s a rank\n", NAME_COLUMNS,
           "peak memory:", cz_bytes_text((double)result->peak_nbytes).text);
    if (options->do_train)
        print_path("model:", options->output_dir, "");
    if (result->has_predictions)
        print_path("predictions:", options->output_dir, "/" CZ_PREDICTIONS_NAME);
}

static int fail(cz_console *console, const cz_error *err, int exit_status)
{
    cz_console_error(console, err->message);
    return exit_status;
}

/* On the watchdog's thread, so with a console of its own. */
static void end_hung_job(void *context, const char *message)
{
    (void)context;
    cz_console console = cz_console_start("zero_train");
    cz_console_error(&console, message);
    cz_parent_socket_abandon(CZ_EXIT_FAILED);
}

static cz_status set_timeout(const cz_train_options *options, cz_comm *comm, cz_error *err)
{
    cz_timeout timeout = CZ_TIMEOUT_INIT;
    timeout.seconds = (double)options->ddp_timeout;
    timeout.setting = "--ddp_timeout";
    timeout.end_process = end_hung_job;
    return cz_comm_set_timeout(comm, &timeout, err);
}

static int train(const cz_train_options *options, int argc, char *const *argv, cz_comm *comm,
                 cz_signals *signals, cz_console *console)
{
    cz_error err;
    const size_t n_ranks = cz_comm_n_ranks(comm);
    if (cz_comm_agree(comm, cz_check_task_count(n_ranks, options->nproc, &err), &err) != CZ_OK)
        return fail(console, &err, CZ_EXIT_USAGE);
    if (options->nproc > 1 && !cz_has_launcher()) {
        int exit_status = CZ_EXIT_FAILED;
        if (cz_launch_ranks(options->nproc, argc, argv, &exit_status, &err) != CZ_OK)
            return fail(console, &err, CZ_EXIT_FAILED);
        return exit_status;
    }
    if (options->nproc > 0 && options->nproc != n_ranks) {
        cz_error_set(&err, CZ_ERR_ARGUMENT,
                     "--nproc is %zu, but the launcher started %zu ranks; leave --nproc out under "
                     "mpirun or srun",
                     options->nproc, n_ranks);
        return fail(console, &err, CZ_EXIT_USAGE);
    }

    const cz_log log = cz_console_log(console);
    if (options->prepare_only) {
        if (cz_prepare_only(options, comm, &log, &err) != CZ_OK)
            return fail(console, &err, CZ_EXIT_FAILED);
        cz_console_finish(console);
        return CZ_EXIT_DONE;
    }
    cz_train_result result;
    if (set_timeout(options, comm, &err) != CZ_OK ||
        cz_train(options, comm, &log, signals, &result, &err) != CZ_OK) {
        /* Then only this rank knows. Its exit makes the launcher end the others. */
        if (cz_comm_is_broken(comm)) {
            console->silent = false;
            cz_error_prefix(err.status, &err, "rank %zu on %s", cz_comm_rank(comm),
                            cz_this_host().text);
        }
        return fail(console, &err, CZ_EXIT_FAILED);
    }
    cz_console_finish(console);
    if (result.stopped_by != CZ_SIGNAL_NONE) {
        cz_console_message(console, CZ_LOG_INFO,
                           "stopped after step %" PRIu64 ", which is saved; go on with "
                           "--resume_from_checkpoint auto",
                           result.n_steps);
        return cz_exit_status_of(result.stopped_by);
    }
    if (!console->silent)
        print_result(options, &result);
    return CZ_EXIT_DONE;
}

static void tell_of_ignored(const cz_args *args, cz_console *console)
{
    cz_string names = {0};
    if (cz_args_list_ignored(args, &names, NULL) == CZ_OK && names.length > 0)
        cz_console_message(console, CZ_LOG_INFO, "without effect here:%s", names.data);
    free(names.data);
}

static int obey(int argc, char *const *argv, cz_comm *comm, cz_signals *signals,
                cz_console *console)
{
    cz_error err;
    cz_train_options options = cz_train_options_default();
    cz_args args;
    if (cz_args_parse(&cz_train_command, argc, argv, &options, &args, &err) != CZ_OK)
        return fail(console, &err, CZ_EXIT_USAGE);

    int exit_status = CZ_EXIT_DONE;
    if (args.intent != CZ_INTENT_RUN) {
        if (!console->silent)
            cz_args_answer(&args, stdout);
    } else if (cz_train_options_settle(&options, &err) != CZ_OK) {
        exit_status = fail(console, &err, CZ_EXIT_USAGE);
    } else {
        if (options.nproc <= 1 || cz_has_launcher())
            tell_of_ignored(&args, console);
        exit_status = train(&options, argc, argv, comm, signals, console);
    }
    cz_args_clear(&args);
    return exit_status;
}

int main(int argc, char **argv)
{
    cz_console console = cz_console_start("zero_train");
    cz_command_line inherited = {0};
    cz_comm *comm = NULL;
    cz_error err;

    /* Passing `ulimit -f` is then a failed write, which is reported and cleaned up. */
    signal(SIGXFSZ, SIG_IGN);
    cz_forget_lone_task();
    cz_signals *signals = cz_signals_catch(!cz_has_launcher());
    if (cz_parent_socket_connect(&err) != CZ_OK || cz_join_world(&comm, &err) != CZ_OK ||
        (cz_has_launcher() && cz_launcher_command_line(&inherited, &err) != CZ_OK))
        return fail(&console, &err, CZ_EXIT_FAILED);
    console.silent = cz_comm_rank(comm) != 0;
    if (inherited.columns > 0) {
        console.terminal = true;
        console.width = inherited.columns;
    }
    if (inherited.argv) {
        argc = inherited.argc;
        argv = inherited.argv;
    }

    const int exit_status = obey(argc, argv, comm, signals, &console);
    fflush(stdout);
    /* The exit handlers of CUDA and MPI could wait for the other ranks. */
    if (cz_comm_is_broken(comm))
        cz_parent_socket_abandon(exit_status);
    cz_comm_destroy(comm);
    free(inherited.argv);
    return cz_parent_socket_leave(exit_status);
}
