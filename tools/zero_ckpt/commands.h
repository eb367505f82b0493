/* zero_ckpt's commands. Each prints its result on stdout. */
#ifndef CZ_TOOLS_ZERO_CKPT_COMMANDS_H
#define CZ_TOOLS_ZERO_CKPT_COMMANDS_H

#include "core/error.h"
#include "tools/cli/console.h"

typedef struct cz_ckpt_args {
    const char *paths[2];
    const char *tags[2];
    bool json;
    bool weights_only;
    cz_console *console;
} cz_ckpt_args;

/* `*is_good` is false if the command did its work, and found a bad file or a difference. */
cz_status cz_inspect(const cz_ckpt_args *request, bool *is_good, cz_error *err);
cz_status cz_verify(const cz_ckpt_args *request, bool *is_good, cz_error *err);
cz_status cz_diff(const cz_ckpt_args *request, bool *is_good, cz_error *err);

#endif
