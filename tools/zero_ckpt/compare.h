/* Comparing the values of two tables, whatever their types, in bounded memory. */
#ifndef CZ_TOOLS_ZERO_CKPT_COMPARE_H
#define CZ_TOOLS_ZERO_CKPT_COMPARE_H

#include "ckpt/table/table.h"
#include "tools/cli/console.h"

/* A NaN equals a NaN, and 0 equals -0. */
typedef struct cz_difference {
    size_t n_differing;
    size_t n_not_finite; /* The differing elements in which either side is NaN or infinite. */
    double largest;      /* Among the others. */
} cz_difference;

/* Fills `out`, which is zeroed and goes by the index in `walked`, for each entry of the roles that
 * `other` has in the same shape. It goes through `walked` in its files' order and skips about in
 * `other`, so that should be the one with fewer files. Both are checked against their checksums. */
cz_status cz_compare(cz_table *walked, cz_table *other, size_t n_roles, cz_console *console,
                     cz_difference *out, cz_error *err);

#endif
