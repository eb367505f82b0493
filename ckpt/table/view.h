/* A view is a table of entries chosen from other tables, under names of its own. Walks, checks and
 * parking reach through it, and of its sources only the one that was read last has files open. */
#ifndef CZ_CKPT_TABLE_VIEW_H
#define CZ_CKPT_TABLE_VIEW_H

#include "ckpt/table/table.h"

typedef struct cz_view cz_view;

/* Closing `*table` releases the view, which is only a handle for building it. */
cz_status cz_view_create(const char *name, cz_view **view, cz_table **table, cz_error *err);

/* Adds a table to choose from, which is complete. If the view `owns` it, a failure closes it. */
cz_status cz_view_attach(cz_view *view, cz_table *source, bool owns, cz_error *err);

/* Shows an entry of the table that was attached last. Entries for the same tensor become tied, to
 * the first one shown. A NULL `origin` keeps the entry's. */
cz_status cz_view_show(cz_view *view, const cz_entry *entry, const char *name, const char *origin,
                       cz_error *err);

#endif
