/* Counts a table's weights by kind and by origin, for a summary. */
#ifndef CZ_TOOLS_CLI_STATISTICS_H
#define CZ_TOOLS_CLI_STATISTICS_H

#include <stdio.h>

#include "ckpt/table/table.h"

#define CZ_MAX_ORIGINS 16

/* A tied tensor counts once, and its further names as ties. */
typedef struct cz_statistics {
    size_t n_names;
    size_t n_ties;
    size_t n_tensors[CZ_KIND_BUFFER + 1]; /* By kind. */
    size_t numel[CZ_KIND_BUFFER + 1];
    size_t total_numel;
    struct {
        const char *text;
        size_t n_tensors;
    } origins[CZ_MAX_ORIGINS];
    size_t n_origins;
} cz_statistics;

cz_statistics cz_statistics_of(const cz_table *table);

/* "27 from fp32 masters, 1 from the base" */
void cz_statistics_print_origins(const cz_statistics *stats, FILE *stream);

/* "trained", "frozen", "buffer", or "" if it is unknown. */
const char *cz_kind_name(cz_kind kind);

#endif
