/* What a path on zero_ckpt's command line stands for, and how its names are printed. */
#ifndef CZ_TOOLS_ZERO_CKPT_INPUT_H
#define CZ_TOOLS_ZERO_CKPT_INPUT_H

#include "ckpt/ckpt.h"

typedef struct cz_ckpt_input {
    cz_ckpt *ckpt; /* NULL for a file or a model's folder. */
    cz_table *table;
} cz_ckpt_input;

/* A folder that holds both a checkpoint and a model stands for the checkpoint. */
cz_status cz_ckpt_input_open(const char *path, const char *tag, cz_ckpt_input *out, cz_error *err);
void cz_ckpt_input_close(cz_ckpt_input *input); /* Accepts a zeroed one. */

const char *cz_ckpt_input_path(const cz_ckpt_input *input);
bool cz_ckpt_input_has_moments(const cz_ckpt_input *input);

/* Prints a JSON string, or null, in ASCII. A byte that is no part of a character becomes U+FFFD. */
void cz_print_json_text(const char *text);

/* Prints a text with its control characters escaped, and spaces up to `width` columns. */
void cz_print_cell(const char *text, size_t width);

#endif
