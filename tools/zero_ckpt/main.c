/* zero_ckpt: looks into checkpoints and files of weights. */
#include <errno.h>
#include <string.h>

#include "core/files.h"
#include "core/numbers.h"
#include "tools/cli/help.h"
#include "tools/zero_ckpt/commands.h"

#define FIELD(field, flag_type) .type = (flag_type), .offset = offsetof(cz_ckpt_args, field)

#define PATH_HELP                                                                                  \
    "A checkpoint, czero's or DeepSpeed's; a model's folder; or a safetensors, PyTorch or HDF5 "   \
    "file."
#define TAG_HELP "Which checkpoint of the run. Default: the latest."

static const cz_flag inspect_flags[] = {
    {"CHECKPOINT", FIELD(paths[0], CZ_FLAG_TEXT), .positional = true, .help = PATH_HELP},
    {"tag", FIELD(tags[0], CZ_FLAG_TEXT), .letter = 't', .value_name = "TAG", .help = TAG_HELP},
    {"json", FIELD(json, CZ_FLAG_BOOLEAN), .help = "Print JSON."},
};

static const cz_flag verify_flags[] = {
    {"CHECKPOINT", FIELD(paths[0], CZ_FLAG_TEXT), .positional = true, .help = PATH_HELP},
    {"tag", FIELD(tags[0], CZ_FLAG_TEXT), .letter = 't', .value_name = "TAG", .help = TAG_HELP},
};

static const cz_flag diff_flags[] = {
    {"A", FIELD(paths[0], CZ_FLAG_TEXT), .positional = true, .help = PATH_HELP},
    {"B", FIELD(paths[1], CZ_FLAG_TEXT), .positional = true, .help = "Another, in any format."},
    {"tag", FIELD(tags[0], CZ_FLAG_TEXT), .letter = 't', .alias = "tag_a", .value_name = "TAG",
     .help = "Which checkpoint of A. Default: the latest."},
    {"tag_b", FIELD(tags[1], CZ_FLAG_TEXT), .value_name = "TAG",
     .help = "Which checkpoint of B. Default: the latest."},
    {"weights_only", FIELD(weights_only, CZ_FLAG_BOOLEAN),
     .help = "Leave out the moments, which are compared if both have them."},
    {"json", FIELD(json, CZ_FLAG_BOOLEAN), .help = "Print JSON."},
};

static const char *const verbs[] = {"inspect", "verify", "diff", NULL};

static const struct {
    cz_command command;
    cz_status (*run)(const cz_ckpt_args *request, bool *is_good, cz_error *err);
} commands[] = {
    {{"zero_ckpt inspect", "CHECKPOINT [flags]",
      "Prints the tags, the step, the stage and the ranks, and each tensor's shape, type and "
      "whether it trains.",
      "  zero_ckpt inspect out\n"
      "  zero_ckpt inspect out --tag global_step40 --json\n",
      inspect_flags, CZ_LENGTH(inspect_flags)},
     cz_inspect},
    {{"zero_ckpt verify", "CHECKPOINT [flags]",
      "Checks every checksum and every piece, and names each bad file. The exit status is 0 only "
      "if there is none.",
      "  zero_ckpt verify out\n"
      "  zero_ckpt verify pytorch_model.bin\n",
      verify_flags, CZ_LENGTH(verify_flags)},
     cz_verify},
    {{"zero_ckpt diff", "A B [flags]",
      "Prints which tensors differ and by how much, whatever their formats and types. The exit "
      "status is 0 only if none does.",
      "  zero_ckpt diff out model.safetensors\n"
      "  zero_ckpt diff out/global_step20 out/global_step40 --weights_only --json\n",
      diff_flags, CZ_LENGTH(diff_flags)},
     cz_diff},
};

static const cz_flag program_flags[] = {
    {"COMMAND", CZ_FLAG_CHOICE, .positional = true, .choices = verbs,
     .help = "inspect lists what a checkpoint holds, verify checks its files, and diff compares it "
             "with another. Each has its own --help."},
};

static const cz_command program = {
    .name = "zero_ckpt",
    .usage = "inspect|verify|diff CHECKPOINT [OTHER] [flags]",
    .summary = "Looks into czero's and DeepSpeed's checkpoints, model folders, and safetensors, "
               "PyTorch and HDF5 files.",
    .examples = "  zero_ckpt inspect out --json\n"
                "  zero_ckpt verify out --tag global_step40\n"
                "  zero_ckpt diff out model.safetensors\n",
    .flags = program_flags,
    .n_flags = CZ_LENGTH(program_flags),
};

static int fail(cz_console *console, const cz_error *err, int exit_status)
{
    cz_console_error(console, err->message);
    return exit_status;
}

int main(int argc, char **argv)
{
    cz_console console = cz_console_start(program.name);
    cz_ckpt_args request = {.console = &console};
    cz_args args;
    cz_error err;

    /* No flag here is a list, so the arguments need no clearing. */
    int verb = 0;
    if (cz_args_parse(&program, argc < 2 ? argc : 2, argv, &verb, &args, &err) != CZ_OK)
        return fail(&console, &err, CZ_EXIT_USAGE);
    if (args.intent == CZ_INTENT_RUN &&
        cz_args_parse(&commands[verb].command, argc - 1, argv + 1, &request, &args, &err) != CZ_OK)
        return fail(&console, &err, CZ_EXIT_USAGE);

    bool is_good = true;
    if (args.intent != CZ_INTENT_RUN)
        cz_args_answer(&args, stdout);
    else if (commands[verb].run(&request, &is_good, &err) != CZ_OK)
        return fail(&console, &err, CZ_EXIT_FAILED);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        cz_errno_status(errno ? errno : EIO, "write", "the result", &err);
        return fail(&console, &err, CZ_EXIT_FAILED);
    }
    return is_good ? CZ_EXIT_DONE : CZ_EXIT_FAILED;
}
