/* Files that are in none of our formats, and the commands that convert them. */
#ifndef CZ_TRAIN_DATA_FORMATS_FOREIGN_H
#define CZ_TRAIN_DATA_FORMATS_FOREIGN_H

#include "core/text.h"

#define CZ_FOREIGN_HEAD_NBYTES 512

/* Whether the name ends so, in any letter case, or does before a last ".gz". */
bool cz_has_data_ending(const char *path, const char *ending);

/* Whether it is Parquet or Arrow, for cz_prepare_file(). False if it cannot be read. */
bool cz_is_arrow_file(const char *path);

/* Fails if the name, or the file's first CZ_FOREIGN_HEAD_NBYTES, tell of such a file. */
cz_status cz_refuse_foreign(const char *path, const cz_string *head, cz_error *err);

typedef struct cz_shell_word {
    char text[320];
} cz_shell_word;

/* A path quoted as one word of a shell, which no command takes for an option. Gives FILE for a path
 * that a message could not hold whole and on one line. */
cz_shell_word cz_shell_path(const char *path);

#endif
