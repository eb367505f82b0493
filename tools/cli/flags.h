/* Command lines, parsed by a table of flags into a struct that already holds the defaults.
 *
 * In a flag's name - and _ are the same, --flag=value works, a boolean may be followed by true or
 * false, the last of a repeated flag wins, and `--` ends the flags. Every command has --help (-h)
 * and --version. */
#ifndef CZ_TOOLS_CLI_FLAGS_H
#define CZ_TOOLS_CLI_FLAGS_H

#include "core/flag.h"
#include "core/text.h"

enum {
    CZ_EXIT_DONE = 0,
    CZ_EXIT_FAILED = 1,
    CZ_EXIT_USAGE = 2,
};

#define CZ_MAX_FLAGS 256

typedef enum cz_intent {
    CZ_INTENT_RUN,
    CZ_INTENT_HELP,
    CZ_INTENT_VERSION,
} cz_intent;

/* What a command line held, besides its values. */
typedef struct cz_args {
    const cz_command *command;
    cz_intent intent; /* --help and --version win over any mistake beside them. */
    bool given[CZ_MAX_FLAGS];
    const char **lists[CZ_MAX_FLAGS];
} cz_args;

/* Fills `values` from argv[1] on, and prints nothing. Wrong usage gives CZ_ERR_ARGUMENT. After a
 * success, cz_args_clear() releases the lists that `values` points to. */
cz_status cz_args_parse(const cz_command *command, int argc, char *const *argv, void *values,
                        cz_args *out, cz_error *err);
void cz_args_clear(cz_args *args);

/* Appends the flags that were given and have no effect, each with its dashes and a space before. */
cz_status cz_args_list_ignored(const cz_args *args, cz_string *names, cz_error *err);

#endif
