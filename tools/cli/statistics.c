#include "tools/cli/statistics.h"

#include <string.h>

#include "core/dtype.h"

static void count_origin(cz_statistics *stats, const char *origin)
{
    size_t i = 0;
    while (i < stats->n_origins && strcmp(stats->origins[i].text, origin) != 0)
        i++;
    if (i == CZ_MAX_ORIGINS)
        return;
    stats->n_origins += i == stats->n_origins;
    stats->origins[i].text = origin;
    stats->origins[i].n_tensors++;
}

cz_statistics cz_statistics_of(const cz_table *table)
{
    cz_statistics stats = {0};
    for (size_t i = 0; i < cz_table_n_entries(table); i++) {
        const cz_entry *entry = cz_table_entry(table, i);
        if (entry->role != CZ_ROLE_WEIGHT)
            continue;
        stats.n_names++;
        if (entry->tied_to) {
            stats.n_ties++;
            continue;
        }
        stats.n_tensors[entry->kind]++;
        stats.numel[entry->kind] += cz_shape_numel(&entry->shape);
        stats.total_numel += cz_shape_numel(&entry->shape);
        if (entry->origin)
            count_origin(&stats, entry->origin);
    }
    return stats;
}

void cz_statistics_print_origins(const cz_statistics *stats, FILE *stream)
{
    for (size_t i = 0; i < stats->n_origins; i++)
        fprintf(stream, "%s%zu from %s", i > 0 ? ", " : "", stats->origins[i].n_tensors,
                stats->origins[i].text);
}

const char *cz_kind_name(cz_kind kind)
{
    static const char *const names[] = {"", "trained", "frozen", "buffer"};
    return names[kind];
}
