/* A table whose tensors are those of another, renamed, joined or cut. */
#ifndef CZ_CKPT_TABLE_REGROUP_H
#define CZ_CKPT_TABLE_REGROUP_H

#include "ckpt/table/table.h"

typedef struct cz_regrouping cz_regrouping;

/* `source` is borrowed, and must stay open while `*table` is read. Closing `*table` releases the
 * regrouping, which is only a handle for building it. */
cz_status cz_regrouping_create(cz_table *source, cz_regrouping **regrouping, cz_table **table,
                               cz_error *err);

/* Adds tensors whose elements, end to end, are those of the inputs. Only the names and shapes of
 * `outputs` are read. Neither side has an empty tensor, and both have equally many elements. The
 * inputs are untied entries of the source, of one type, and each is used once in the table. */
cz_status cz_regrouping_add(cz_regrouping *regrouping, const cz_entry *const *inputs,
                            const cz_entry *outputs, size_t n_outputs, cz_error *err);

#endif
