#include "tools/cli/statistics.h"

#include <string.h>

#include "core/dtype.h"

static void count_origin(cz_tally *tally, const char *origin)
{
    size_t i = 0;
    while (i < tally->n_origins && strcmp(tally->origins[i].text, origin) != 0)
        i++;
    if (i == CZ_MAX_ORIGINS)
        return;
    tally->n_origins += i == tally->n_origins;
    tally->origins[i].text = origin;
    tally->origins[i].n_tensors++;
}

cz_tally cz_tally_of(const cz_table *table)
{
    cz_tally tally = {0};
    for (size_t i = 0; i < cz_table_n_entries(table); i++) {
        const cz_entry *entry = cz_table_entry(table, i);
        if (entry->role != CZ_ROLE_WEIGHT)
            continue;
        tally.n_names++;
        if (entry->tied_to) {
            tally.n_ties++;
            continue;
        }
        tally.n_tensors[entry->kind]++;
        tally.numel[entry->kind] += cz_shape_numel(&entry->shape);
        tally.total_numel += cz_shape_numel(&entry->shape);
        if (entry->origin)
            count_origin(&tally, entry->origin);
    }
    return tally;
}

void cz_tally_print_origins(const cz_tally *tally, FILE *stream)
{
    for (size_t i = 0; i < tally->n_origins; i++)
        fprintf(stream, "%s%zu from %s", i > 0 ? ", " : "", tally->origins[i].n_tensors,
                tally->origins[i].text);
}

const char *cz_kind_name(cz_kind kind)
{
    static const char *const names[] = {"", "trained", "frozen", "buffer"};
    return names[kind];
}
