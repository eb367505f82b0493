/* The command line of zero_train. */
#ifndef CZ_TOOLS_CLI_TRAIN_FLAGS_H
#define CZ_TOOLS_CLI_TRAIN_FLAGS_H

#include "tools/cli/flags.h"
#include "train/args/options.h"

/* It fills cz_train_options. A command with more flags puts those at the start of its values. */
extern const cz_command cz_train_command;

cz_given_options cz_train_args_given(const cz_args *args);

/* cz_args_parse() into options that start from their defaults, noting which flags were given.
 * `command` is cz_train_command, or another with its flags. To train, follow this with
 * cz_train_options_settle(). */
cz_status cz_train_args_parse(const cz_command *command, int argc, char *const *argv,
                              cz_train_options *options, cz_args *out, cz_error *err);

#endif
