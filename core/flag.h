/* How a program declares its command line: a table of flags, each of which fills a field of a
 * struct. tools/cli parses by such a table, and writes the help from it. */
#ifndef CZ_CORE_FLAG_H
#define CZ_CORE_FLAG_H

#include <stdbool.h>
#include <stddef.h>

/* The comments give the type of the field that a flag fills. */
typedef enum cz_flag_type {
    CZ_FLAG_BOOLEAN, /* bool */
    CZ_FLAG_COUNT,   /* size_t */
    CZ_FLAG_INTEGER, /* int64_t */
    CZ_FLAG_NUMBER,  /* double */
    CZ_FLAG_BYTES,   /* size_t, from "5GB" (powers of 1,000), "512MiB" (of 1,024) or "4096" */
    CZ_FLAG_CHOICE,  /* int or an enum: the index in `choices` */
    CZ_FLAG_TEXT,    /* const char *, never empty, which points into argv */
    CZ_FLAG_LIST,    /* const char *const *: a repeatable flag's texts, and then NULL */

    /* These fill nothing. */
    CZ_FLAG_IGNORED, /* Accepted with all the values that follow. */
    CZ_FLAG_REFUSED, /* Known, but not supported; `help` says what to do. "Off" is accepted. */
    CZ_FLAG_HEADING, /* Not a flag: `name` heads the following ones in the help. */
} cz_flag_type;

typedef struct cz_flag {
    const char *name; /* "output_dir", without dashes; for a positional, "OUTPUT". */
    cz_flag_type type;
    size_t offset;          /* Of its field, from offsetof(). */
    const char *value_name; /* For the help: "DIR". A choice shows its choices instead. */
    const char *help;       /* NULL leaves the flag out of the help. */

    const char *alias;
    const char *const *hidden_aliases; /* Left out of the help. NULL ends the list. */
    const char *off;                   /* Of a refused flag, besides false, 0, None and "". */
    const char *const *choices;        /* NULL ends the list. */
    double min;                        /* Of a number of any type. */
    double max;                        /* 0: only the type limits it. */
    size_t given_offset;    /* Of a bool that is set when the flag is given. 0: there is none. */
    const char *config_key; /* The key of a DeepSpeed config that the flag fills, or NULL. */

    const char *default_text; /* Replaces "{default}" in `help`. */
    int default_choice;       /* The same for a choice, as an index in `choices`. */

    char letter;        /* 't' for -t. */
    bool takes_several; /* A list takes all the values that follow it. */
    bool positional;    /* Required, in the order of the table. It is a text or a choice. */
    bool inherited;     /* A count or number whose default comes from a resumed Trainer's run. */
} cz_flag;

typedef struct cz_command {
    const char *name;  /* "zero_to_fp32" */
    const char *usage; /* What follows the name: "CHECKPOINT OUTPUT [flags]". */
    const char *summary;
    const char *examples; /* Shown as they are, last. Each line ends with a newline. */
    const cz_flag *flags;
    size_t n_flags;
} cz_command;

#endif
