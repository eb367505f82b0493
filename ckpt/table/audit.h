/* An audit checks files against their checksums, and goes on past a bad one. */
#ifndef CZ_CKPT_TABLE_AUDIT_H
#define CZ_CKPT_TABLE_AUDIT_H

#include "core/folders.h"

/* Start it zeroed, and clear `faults` with cz_names_clear(). */
typedef struct cz_audit {
    /* Ranks can divide the files between them. With no ranks, the audit takes them all. */
    size_t rank;
    size_t n_ranks;
    size_t n_offered;

    size_t n_files;     /* That it took. */
    size_t n_unchecked; /* Those of them that hold no checksum of their data. */
    size_t nbytes;
    cz_names faults; /* A message for each bad file, which names it. */
} cz_audit;

/* Whether this rank checks the next file. Call it once for each file, in the same order on all
 * ranks. */
bool cz_audit_takes(cz_audit *audit);

/* Takes the outcome of checking a file. A fault of the file is noted, and gives CZ_OK. */
cz_status cz_audit_note(cz_audit *audit, cz_status status, cz_error *err);

#endif
