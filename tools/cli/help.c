#include "tools/cli/help.h"

#include <string.h>

#include "tools/cli/flag_values.h"

#define HELP_COLUMN 32
#define LINE_COLUMNS 100
#define DEFAULT_MARK "{default}"
#define MAX_HELP_NBYTES 1024

/* Writes words from column `indent`, where the cursor is, and ends the last line. */
static void write_wrapped(FILE *stream, const char *text, int indent)
{
    int column = indent;
    while (*text) {
        const int length = (int)strcspn(text, " ");
        if (column > indent && column + 1 + length > LINE_COLUMNS) {
            fprintf(stream, "\n%*s", indent, "");
            column = indent;
        }
        column += fprintf(stream, "%s%.*s", column > indent ? " " : "", length, text);
        text += length + (text[length] == ' ');
    }
    fputc('\n', stream);
}

/* Returns the columns written. */
static int write_spellings(FILE *stream, const cz_flag *flag)
{
    int column = fprintf(stream, "  ");
    if (flag->letter)
        column += fprintf(stream, "-%c, ", flag->letter);
    column += fprintf(stream, "%s%s", flag->positional ? "" : "--", flag->name);
    if (flag->alias)
        column += fprintf(stream, ", --%s", flag->alias);
    if (flag->value_name)
        column += fprintf(stream, " %s", flag->value_name);
    else if (flag->choices)
        column += fprintf(stream, " %s", cz_flag_choices_text(flag).text);
    return column;
}

static void write_description(FILE *stream, const cz_flag *flag)
{
    const char *mark = strstr(flag->help, DEFAULT_MARK);
    if (!mark) {
        write_wrapped(stream, flag->help, HELP_COLUMN);
        return;
    }
    const char *value = flag->choices ? flag->choices[flag->default_choice] : flag->default_text;
    char text[MAX_HELP_NBYTES];
    snprintf(text, sizeof text, "%.*s%s%s", (int)(mark - flag->help), flag->help, value,
             mark + strlen(DEFAULT_MARK));
    write_wrapped(stream, text, HELP_COLUMN);
}

static void write_flag(FILE *stream, const cz_flag *flag)
{
    const int column = write_spellings(stream, flag);
    if (column + 2 > HELP_COLUMN)
        fprintf(stream, "\n%*s", HELP_COLUMN, "");
    else
        fprintf(stream, "%*s", HELP_COLUMN - column, "");
    write_description(stream, flag);
}

static void write_help(FILE *stream, const cz_command *command)
{
    fprintf(stream, "usage: %s %s\n\n", command->name, command->usage);
    write_wrapped(stream, command->summary, 0);
    for (size_t i = 0; i < command->n_flags; i++) {
        const cz_flag *flag = &command->flags[i];
        if (flag->type == CZ_FLAG_HEADING || i == 0)
            fputc('\n', stream);
        if (flag->type == CZ_FLAG_HEADING)
            fprintf(stream, "%s:\n", flag->name);
        else if (flag->help && flag->type != CZ_FLAG_REFUSED)
            write_flag(stream, flag);
    }
    fputc('\n', stream);
    write_flag(stream, &(cz_flag){.name = "help", .letter = 'h', .help = "Show this text."});
    write_flag(stream, &(cz_flag){.name = "version", .help = "Show the version."});
    fputs("\nIn a flag's name, - and _ are the same. --flag=value works too, and a switch may be "
          "followed by\ntrue or false. The exit status is 0 when done, 1 after a failure, and 2 "
          "for wrong usage.\n",
          stream);
    if (command->examples)
        fprintf(stream, "\nExamples:\n%s", command->examples);
}

void cz_args_answer(const cz_args *args, FILE *stream)
{
    if (args->intent == CZ_INTENT_HELP)
        write_help(stream, args->command);
    else if (args->intent == CZ_INTENT_VERSION)
        fprintf(stream, "%s (czero) %s\n", args->command->name, cz_version());
}
