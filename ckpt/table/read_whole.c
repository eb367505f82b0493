/* Reads many tensors in one walk over a table. */
#include "ckpt/table/table.h"
#include "core/dtype.h"
#include "core/memory.h"
#include "core/numbers.h"

#define SCRATCH_NBYTES (256 * CZ_KIB)

typedef struct whole_reader {
    cz_table *table;
    const cz_destination **wanted; /* By the index of a tensor's first entry. */
    char *scratch;                 /* For what is only checked. */
} whole_reader;

static cz_status read_piece(void *state, const cz_entry *entry, size_t begin, size_t numel,
                            cz_error *err)
{
    const whole_reader *r = state;
    const cz_destination *to = r->wanted[cz_table_index(r->table, entry)];
    if (!to)
        return CZ_OK;
    if (to->data)
        return cz_table_read(r->table, entry, begin, numel, to->dtype,
                             cz_element(to->data, to->dtype, begin), err);
    const size_t chunk_numel = SCRATCH_NBYTES / cz_dtype_nbytes(entry->dtype);
    for (size_t done = 0; done < numel; done += chunk_numel)
        CZ_TRY(cz_table_read(r->table, entry, begin + done, cz_min(chunk_numel, numel - done),
                             entry->dtype, r->scratch, err));
    return CZ_OK;
}

static cz_status want(whole_reader *r, const cz_destination *to, cz_error *err)
{
    const cz_entry *entry = to->entry;
    if (!entry || cz_table_find(r->table, entry->name, entry->role) != entry ||
        !cz_dtype_is_valid(to->dtype))
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "%s: a destination needs one of this table's entries, and a type",
                       cz_table_name(r->table));
    const size_t index = cz_table_index(r->table, cz_table_untie(r->table, entry));
    if (r->wanted[index])
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "%s: \"%s\" and \"%s\" are one tensor; give it one destination",
                       cz_table_name(r->table), r->wanted[index]->entry->name, entry->name);
    r->wanted[index] = to;
    return CZ_OK;
}

cz_status cz_table_read_whole(cz_table *table, const cz_destination *destinations,
                              size_t n_destinations, cz_error *err)
{
    whole_reader r = {.table = table};
    bool has_role[CZ_N_ROLES] = {false};
    cz_status status;

    CZ_TRY_CLEANUP(CZ_NEW(r.wanted, cz_table_n_entries(table), err));
    CZ_TRY_CLEANUP(CZ_NEW(r.scratch, SCRATCH_NBYTES, err));
    for (size_t i = 0; i < n_destinations; i++) {
        CZ_TRY_CLEANUP(want(&r, &destinations[i], err));
        has_role[destinations[i].entry->role] = true;
    }
    for (size_t role = 0; role < CZ_N_ROLES; role++) {
        if (has_role[role])
            CZ_TRY_CLEANUP(cz_table_walk(table, (cz_role)role, &(cz_visitor){read_piece, &r}, err));
    }

cleanup:
    free(r.scratch);
    free(r.wanted);
    return status;
}
