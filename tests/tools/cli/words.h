/* Command lines for tests. */
#ifndef CZ_TESTS_TOOLS_CLI_WORDS_H
#define CZ_TESTS_TOOLS_CLI_WORDS_H

#include <string.h>

#include "tests/support/support.h"

typedef struct words {
    int argc;
    char **argv;
} words;

/* Puts a program's name first, and cuts at spaces. The result is in scratch memory. */
static inline words split_words(const char *line)
{
    words w = {0, scratch_alloc(strlen(line) + 2, sizeof(char *))};
    char *rest = NULL;
    for (char *word = strtok_r(scratch_format("program %s", line), " ", &rest); word;
         word = strtok_r(NULL, " ", &rest))
        w.argv[w.argc++] = word;
    return w;
}

#endif
