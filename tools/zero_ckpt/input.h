/* What a path on zero_ckpt's command line stands for, and how its names are printed. */
#ifndef CZ_TOOLS_ZERO_CKPT_INPUT_H
#define CZ_TOOLS_ZERO_CKPT_INPUT_H

#include "ckpt/ckpt.h"

typedef struct cz_subject {
    cz_ckpt *ckpt; /* NULL for a file or a model's folder. */
    cz_table *table;
} cz_subject;

/* A folder that holds both a checkpoint and a model stands for the checkpoint. */
cz_status cz_subject_open(const char *path, const char *tag, cz_subject *out, cz_error *err);
void cz_subject_close(cz_subject *subject); /* Accepts a zeroed one. */

const char *cz_subject_path(const cz_subject *subject);
bool cz_subject_has_moments(const cz_subject *subject);

/* Prints a JSON string, or null, in ASCII. A byte that is no part of a character becomes U+FFFD. */
void cz_print_json_text(const char *text);

/* Prints a text with its control characters escaped, and spaces up to `width` columns. */
void cz_print_cell(const char *text, size_t width);

#endif
