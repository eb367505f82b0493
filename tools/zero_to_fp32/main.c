/* zero_to_fp32: rebuilds a model's weights from a checkpoint. */
#include <inttypes.h>
#include <signal.h>

#include "ckpt/best.h"
#include "ckpt/export/export.h"
#include "ckpt/hf/folder/loadable.h"
#include "ckpt/hf/folder/model_files.h"
#include "ckpt/hf/folder/sentence_model.h"
#include "core/dtype.h"
#include "core/folders.h"
#include "core/numbers.h"
#include "core/text.h"
#include "tools/cli/console.h"
#include "tools/cli/help.h"
#include "tools/cli/statistics.h"
#include "tools/zero_to_fp32/overwrite.h"
#include "tools/zero_to_fp32/results.h"

#define DEFAULT_SHARD_NBYTES 5000000000

typedef struct options {
    const char *checkpoint;
    const char *output;
    const char *tag;
    bool debug;
    bool allow_mismatch;
    cz_weights_options weights;
    cz_export_options export;
} options;

#define FIELD(field, flag_type) .type = (flag_type), .offset = offsetof(options, field)

static const char *const dtype_choices[] = {"fp32", "bf16", "fp16", NULL};

static const cz_flag flags[] = {
    {"CHECKPOINT", FIELD(checkpoint, CZ_FLAG_TEXT), .positional = true,
     .help = "The folder of a run or of one of its tags, czero's or DeepSpeed's."},
    {"OUTPUT", FIELD(output, CZ_FLAG_TEXT), .positional = true,
     .help = "One file, if it ends in .safetensors, .bin, .pt, .pth or .h5. Else a folder, which "
             "also gets the model's config and tokenizer."},

    {"What to write", .type = CZ_FLAG_HEADING},
    {"tag", FIELD(tag, CZ_FLAG_TEXT), .letter = 't', .value_name = "TAG",
     .help = "Which checkpoint of the run, such as global_step40. Default: the latest."},
    {"base", FIELD(weights.base, CZ_FLAG_TEXT), .value_name = "MODEL",
     .help = "The folder or file of the model that was trained. It supplies whatever the "
             "checkpoint lacks."},
    {"allow_missing", FIELD(weights.allow_missing, CZ_FLAG_BOOLEAN),
     .help = "Leave out the tensors that there are no values for, rather than fail."},
    {"allow_mismatch", FIELD(allow_mismatch, CZ_FLAG_BOOLEAN),
     .help = "Take DeepSpeed's fp32 masters though they do not match the saved model, as after "
             "averaging, or though the ranks' settings differ; take a --base whose frozen "
             "weights or layers are not the run's; write a folder whose config would not "
             "load its weights."},
    {"exclude_frozen_parameters", FIELD(weights.exclude_frozen, CZ_FLAG_BOOLEAN),
     .help = "Write only what trained, and the buffers."},
    {"merge_lora", FIELD(weights.merge_lora, CZ_FLAG_BOOLEAN),
     .help = "Write the model with a LoRA checkpoint's adapter merged in, rather than the "
             "adapter."},
    {"strip_prefix", FIELD(weights.strip_prefix, CZ_FLAG_TEXT), .value_name = "PREFIX",
     .help = "Drop this from the names that start with it, such as _forward_module."},

    {"How to write it", .type = CZ_FLAG_HEADING},
    {"dtype", FIELD(export.dtype, CZ_FLAG_CHOICE), .choices = dtype_choices,
     .help = "The type of floating-point tensors, rounded to nearest even. Default: fp32."},
    {"safe_serialization", FIELD(export.safe_serialization, CZ_FLAG_BOOLEAN),
     .help = "Give a folder model.safetensors, rather than pytorch_model.bin."},
    {"max_shard_size", FIELD(export.max_shard_nbytes, CZ_FLAG_BYTES), .value_name = "SIZE",
     .min = 1, .help = "Past this, a folder gets shards and an index. Default: 5GB."},
    {"no_sync", FIELD(export.no_sync, CZ_FLAG_BOOLEAN), .help = "Do not wait for the disk."},
    {"debug", FIELD(debug, CZ_FLAG_BOOLEAN), .letter = 'd',
     .help = "List the tensors, and where each comes from."},
};

static const cz_command command = {
    .name = "zero_to_fp32",
    .usage = "CHECKPOINT OUTPUT [flags]",
    .summary = "Rebuilds every weight of a czero or DeepSpeed checkpoint, frozen and tied ones "
               "too, whatever its ZeRO stage and ranks. OUTPUT appears whole or not at all.",
    .examples = "  zero_to_fp32 out model.safetensors\n"
                "  zero_to_fp32 out/checkpoint-500 model --safe_serialization --dtype bf16\n"
                "  zero_to_fp32 out early.bin --tag global_step40 --base pretrained\n"
                "  zero_to_fp32 lora-run merged --merge_lora\n",
    .flags = flags,
    .n_flags = CZ_LENGTH(flags),
};

static volatile sig_atomic_t stop_signal;

static void note_signal(int number)
{
    stop_signal = number;
}

/* The export then removes its draft. A signal that is ignored, as under nohup, stays so. */
static void catch_signals(void)
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < CZ_LENGTH(numbers); i++) {
        struct sigaction action;
        if (sigaction(numbers[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN) {
            action = (struct sigaction){.sa_handler = note_signal, .sa_flags = SA_RESTART};
            sigaction(numbers[i], &action, NULL);
        }
    }
}

typedef struct consolidation {
    const options *options;
    cz_console *console;
    cz_ckpt *ckpt;
    cz_assembly assembly;
    cz_model_files files;
} consolidation;

static void show_progress(void *context, size_t done_nbytes, size_t total_nbytes)
{
    const consolidation *j = context;
    const cz_progress progress = {
        .job = "writing", .done = (double)done_nbytes, .total = (double)total_nbytes};
    cz_console_progress(j->console, &progress);
}

static void list_tensors(const consolidation *j)
{
    for (size_t i = 0; i < cz_table_n_entries(j->assembly.table); i++) {
        const cz_entry *entry = cz_table_entry(j->assembly.table, i);
        if (entry->role != CZ_ROLE_WEIGHT)
            continue;
        const char *source = entry->tied_to ? entry->tied_to : entry->origin;
        cz_console_message(j->console, CZ_LOG_INFO, "%s %s%s%s, %s %s", entry->name,
                           cz_shape_text(&entry->shape).text, entry->kind ? ", " : "",
                           cz_kind_name(entry->kind), entry->tied_to ? "tied to" : "from",
                           source ? source : "the checkpoint");
    }
}

static void print_summary(const consolidation *j, const cz_export_report *report)
{
    const cz_statistics stats = cz_statistics_of(j->assembly.table);
    cz_print_harmless(stdout, j->options->output);
    printf(": %s%zu tensors in %s", j->assembly.is_adapter ? "a LoRA adapter of " : "",
           stats.n_names, cz_dtype_name(j->options->export.dtype));
    if (stats.n_tensors[CZ_KIND_UNKNOWN] == 0)
        printf(" (%zu trained, %zu frozen, %zu tied, %zu buffers)",
               stats.n_tensors[CZ_KIND_TRAINABLE], stats.n_tensors[CZ_KIND_FROZEN], stats.n_ties,
               stats.n_tensors[CZ_KIND_BUFFER]);
    else if (stats.n_ties > 0)
        printf(" (%zu tied)", stats.n_ties);
    printf(", from step %" PRIu64 "\n  ", cz_ckpt_step(j->ckpt));
    const cz_best_tag best = cz_find_best_tag(j->ckpt->fs, j->options->checkpoint);
    if (best.step > 0)
        printf("the run's best is step %" PRIu64 ": --tag %s\n  ", best.step, best.name.text);
    cz_statistics_print_origins(&stats, stdout);
    printf("\n  %s in %zu file%s", cz_bytes_text((double)report->nbytes).text, report->n_files,
           report->n_files == 1 ? "" : "s");
    for (size_t i = 0; i < j->files.count; i++) {
        fputs(i == 0 ? ", beside " : ", ", stdout);
        cz_print_harmless(stdout, j->files.files[i].name);
    }
    printf("\n");
}

static cz_status gather_files(consolidation *j, cz_error *err)
{
    const options *o = j->options;
    const cz_fs *fs = j->ckpt->fs;
    const char *base = o->weights.base;
    if (base && !cz_is_folder(fs, base))
        base = NULL;
    CZ_TRY(cz_model_files_read(j->ckpt, base, o->export.dtype, &j->assembly, &j->files, err));
    CZ_TRY(cz_sentence_unpack(j->ckpt, base, o->export.dtype, &j->assembly, &j->files, err));
    CZ_TRY(cz_make_loadable(j->ckpt, &o->weights, &j->files, o->output, &j->assembly, err));
    if (cz_is_same_file(o->output, j->ckpt->files_dir))
        cz_model_files_spare(j->ckpt, &j->files);
    return cz_model_files_check_kept(fs, o->output, o->export.dtype, &j->assembly, &j->files, err);
}

static cz_status prepare(consolidation *j, cz_error *err)
{
    const options *o = j->options;
    const cz_fs *fs = cz_system_fs();
    if (o->weights.base && !cz_is_folder(fs, o->weights.base) && !cz_is_file(fs, o->weights.base))
        return cz_fail(err, CZ_ERR_NOT_FOUND,
                       "--base %s is no folder or file; for a model of the hub, give the folder "
                       "that `hf download` prints",
                       o->weights.base);
    const cz_ckpt_options reading = {.skip_moments = true,
                                     .allow_mismatch = o->allow_mismatch,
                                     .allow_unreadable = o->weights.allow_missing};
    CZ_TRY(cz_ckpt_open_with(fs, o->checkpoint, o->tag, &reading, &j->ckpt, err));
    CZ_TRY(cz_assemble(j->ckpt, &o->weights, true, &j->assembly, err));
    CZ_TRY(cz_check_overwrite(o->output, j->ckpt, o->weights.base, &j->assembly, err));
    CZ_TRY(cz_check_results(o->output, j->ckpt, j->assembly.table, &o->weights, err));
    return cz_export_is_file(o->output) ? CZ_OK : gather_files(j, err);
}

static cz_status write_output(consolidation *j, cz_error *err)
{
    const options *o = j->options;
    for (size_t i = 0; i < j->assembly.warnings.count; i++)
        cz_console_message(j->console, CZ_LOG_WARNING, "%s", j->assembly.warnings.names[i]);
    if (o->debug)
        list_tensors(j);

    const cz_export_extras extras = {
        .is_adapter = j->assembly.is_adapter,
        .refuses_overflow = true,
        .files = j->files.files,
        .n_files = j->files.count,
        .progress = show_progress,
        .context = j,
        .stop = &stop_signal,
    };
    cz_export_report report = {0};
    catch_signals();
    CZ_TRY(cz_export(j->ckpt->fs, j->assembly.table, o->output, &o->export, &extras, &report, err));
    cz_console_finish(j->console);
    if (report.n_overflows > 0)
        cz_console_message(j->console, CZ_LOG_WARNING,
                           "too large for %s, and so infinite: %zu values in %zu buffers, first in "
                           "\"%s\"; use --dtype %s",
                           cz_dtype_name(o->export.dtype), report.n_overflows,
                           report.n_overflowed_tensors, report.first_overflowed,
                           o->export.dtype == CZ_FP16 ? "bf16" : "fp32");
    if (report.n_set_aside > 0)
        cz_console_message(j->console, CZ_LOG_WARNING,
                           "the safetensors files in %s would have been loaded in place of the new "
                           "weights, so their names now end in .old",
                           o->output);
    print_summary(j, &report);
    return CZ_OK;
}

static cz_status consolidate(const options *o, cz_console *console, cz_error *err)
{
    consolidation j = {.options = o, .console = console};
    cz_status status = prepare(&j, err);
    if (status == CZ_OK)
        status = write_output(&j, err);
    cz_model_files_clear(&j.files);
    cz_assembly_clear(&j.assembly);
    cz_ckpt_close(j.ckpt);
    return status;
}

int main(int argc, char **argv)
{
    cz_console console = cz_console_start(command.name);
    options o = {.weights = CZ_WEIGHTS_OPTIONS_INIT, .export = CZ_EXPORT_OPTIONS_INIT};
    o.export.max_shard_nbytes = DEFAULT_SHARD_NBYTES;
    cz_args args;
    cz_error err;

    /* Passing `ulimit -f` is then a failed write, which is reported and cleaned up. */
    signal(SIGXFSZ, SIG_IGN);
    if (cz_args_parse(&command, argc, argv, &o, &args, &err) != CZ_OK) {
        cz_console_error(&console, err.message);
        return CZ_EXIT_USAGE;
    }
    int exit_status = CZ_EXIT_DONE;
    if (args.intent != CZ_INTENT_RUN) {
        cz_args_answer(&args, stdout);
    } else if (cz_weights_options_check(&o.weights, &err) != CZ_OK) {
        exit_status = CZ_EXIT_USAGE;
    } else if (consolidate(&o, &console, &err) != CZ_OK) {
        exit_status = CZ_EXIT_FAILED;
    }
    if (exit_status != CZ_EXIT_DONE)
        cz_console_error(&console, err.message);
    cz_args_clear(&args);
    /* A shell stops its script only if the program dies of the signal. */
    if (stop_signal && exit_status != CZ_EXIT_DONE) {
        signal(stop_signal, SIG_DFL);
        raise(stop_signal);
    }
    return exit_status;
}
