#include "ckpt/table/table.h"

#include "core/dtype.h"
#include "core/memory.h"
#include "core/name_map.h"
#include "core/numbers.h"
#include "core/parallel.h"
#include "core/text.h"

/* Reads that convert go through a buffer that fits in the L2 cache. */
#define STAGING_NBYTES (256 * CZ_KIB)

/* What one of many threads reads at a time, and what a single reader hands them to convert. */
#define PIECE_NBYTES (64 * CZ_KIB)
#define SHARED_STAGING_NBYTES CZ_MIB

struct cz_table {
    cz_source source;
    cz_table_hooks hooks;
    char *name;
    cz_names names; /* Of the entries. A moment shares its weight's. */
    cz_entry *entries;
    size_t n_entries;
    size_t capacity;
    cz_name_map by_name[CZ_N_ROLES];
    char *staging;
    void (*release)(void *owned);
    void *owned;
};

cz_status cz_table_create(const cz_source *source, cz_table **out, cz_error *err)
{
    *out = NULL;
    cz_source own = CZ_SOURCE_INIT;
    cz_table *table = NULL;
    cz_status status;

    CZ_TRY(cz_sized_read(&own, source, "cz_source", err));
    if (!own.name || !own.read)
        CZ_TRY_CLEANUP(
            cz_fail(err, CZ_ERR_ARGUMENT, "a cz_source needs a name and a read function"));
    CZ_TRY_CLEANUP(CZ_NEW(table, 1, err));
    CZ_TRY_CLEANUP(cz_format(&table->name, err, "%s", own.name));
    table->source = own;
    *out = table;
    return CZ_OK;

cleanup:
    free(table);
    if (own.close)
        own.close(own.context);
    return status;
}

void cz_table_close(cz_table *table)
{
    if (!table)
        return;
    if (table->source.close)
        table->source.close(table->source.context);
    if (table->release)
        table->release(table->owned);
    for (size_t role = 0; role < CZ_N_ROLES; role++)
        cz_name_map_clear(&table->by_name[role]);
    cz_names_clear(&table->names);
    free(table->entries);
    free(table->staging);
    free(table->name);
    free(table);
}

static cz_status check_entry(const cz_table *table, const cz_entry *entry, cz_error *err)
{
    if (!entry->name || (size_t)entry->role >= CZ_N_ROLES || !cz_dtype_is_valid(entry->dtype) ||
        !cz_shape_is_valid(&entry->shape))
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "%s: entry %zu needs a name, a role, a type, and a shape of at most %d "
                       "dimensions and 2^48 elements",
                       table->name, table->n_entries, CZ_MAX_DIMS);
    if (cz_table_find(table, entry->name, entry->role))
        return cz_fail(err, CZ_ERR_FORMAT, "%s holds two tensors named \"%s\"; rename one",
                       table->name, entry->name);
    return CZ_OK;
}

cz_status cz_table_add(cz_table *table, const cz_entry *entry, cz_error *err)
{
    cz_entry own = CZ_ENTRY_INIT;
    CZ_TRY(cz_sized_read(&own, entry, "cz_entry", err));
    CZ_TRY(check_entry(table, &own, err));
    if (own.tied_to) {
        const cz_entry *first = cz_table_find(table, own.tied_to, own.role);
        if (!first || !cz_shape_equal(&first->shape, &own.shape))
            return cz_fail(err, CZ_ERR_ARGUMENT,
                           "%s: \"%s\" is tied to \"%s\", which is no earlier entry of its shape",
                           table->name, own.name, own.tied_to);
        own.tied_to = cz_table_untie(table, first)->name;
    }

    CZ_TRY(CZ_RESERVE(table->entries, table->capacity, table->n_entries + 1, err));
    const cz_entry *weight = cz_table_find(table, own.name, CZ_ROLE_WEIGHT);
    if (!weight)
        CZ_TRY(cz_names_add(&table->names, own.name, err));
    own.name = weight ? weight->name : table->names.names[table->names.count - 1];
    CZ_TRY(cz_name_map_put(&table->by_name[own.role], own.name, table->n_entries, err));
    table->entries[table->n_entries++] = own;
    return CZ_OK;
}

void cz_table_set_hooks(cz_table *table, const cz_table_hooks *hooks)
{
    table->hooks = *hooks;
}

void cz_table_adopt(cz_table *table, void (*release)(void *owned), void *owned)
{
    table->release = release;
    table->owned = owned;
}

size_t cz_table_index(const cz_table *table, const cz_entry *entry)
{
    return (size_t)(entry - table->entries);
}

const cz_entry *cz_table_untie(const cz_table *table, const cz_entry *entry)
{
    return entry->tied_to ? cz_table_find(table, entry->tied_to, entry->role) : entry;
}

const char *cz_table_name(const cz_table *table)
{
    return table->name;
}

size_t cz_table_n_entries(const cz_table *table)
{
    return table->n_entries;
}

const cz_entry *cz_table_entry(const cz_table *table, size_t index)
{
    return index < table->n_entries ? &table->entries[index] : NULL;
}

const cz_entry *cz_table_find(const cz_table *table, const char *name, cz_role role)
{
    size_t index = 0;
    if ((size_t)role >= CZ_N_ROLES || !cz_name_map_get(&table->by_name[role], name, &index))
        return NULL;
    return &table->entries[index];
}

static cz_status check_conversion(const cz_table *table, const cz_entry *entry, cz_dtype dtype,
                                  cz_error *err)
{
    if (dtype != entry->dtype && !(cz_dtype_is_float(dtype) && cz_dtype_is_float(entry->dtype)))
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s: \"%s\" is %s and cannot be read as %s; use a file in which it has "
                       "that kind of type",
                       table->name, entry->name, cz_dtype_name(entry->dtype), cz_dtype_name(dtype));
    return CZ_OK;
}

static cz_status read_converted(cz_table *table, const cz_entry *entry, size_t begin, size_t numel,
                                cz_dtype dtype, void *dst, cz_error *err)
{
    CZ_TRY(check_conversion(table, entry, dtype, err));
    if (!table->staging)
        CZ_TRY(CZ_NEW(table->staging, STAGING_NBYTES, err));
    const cz_source *source = &table->source;
    const size_t chunk_numel = STAGING_NBYTES / cz_dtype_nbytes(entry->dtype);
    for (size_t done = 0; done < numel; done += chunk_numel) {
        const size_t count = cz_min(chunk_numel, numel - done);
        CZ_TRY(source->read(source->context, entry, begin + done, count, table->staging, err));
        cz_convert(cz_element(dst, dtype, done), dtype, table->staging, entry->dtype, count);
    }
    return CZ_OK;
}

static cz_status check_range(const cz_table *table, const cz_entry *entry, size_t begin,
                             size_t numel, cz_error *err)
{
    if (!entry)
        return cz_fail(err, CZ_ERR_ARGUMENT, "%s has no such tensor; check what cz_table_find gave",
                       table->name);
    const size_t entry_numel = cz_shape_numel(&entry->shape);
    if (begin > entry_numel || numel > entry_numel - begin)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "%s: cannot read %zu elements from element %zu of \"%s\", which has %zu",
                       table->name, numel, begin, entry->name, entry_numel);
    return CZ_OK;
}

cz_status cz_table_read(cz_table *table, const cz_entry *entry, size_t begin, size_t numel,
                        cz_dtype dtype, void *dst, cz_error *err)
{
    CZ_TRY(check_range(table, entry, begin, numel, err));
    if (numel == 0)
        return CZ_OK;
    if (dtype != entry->dtype)
        return read_converted(table, entry, begin, numel, dtype, dst, err);
    return table->source.read(table->source.context, entry, begin, numel, dst, err);
}

bool cz_table_allows_threads(const cz_table *table, const cz_entry *entry)
{
    return table->hooks.allows_threads && table->hooks.allows_threads(table->source.context, entry);
}

typedef struct threaded_read {
    const cz_source *source;
    const cz_entry *entry;
    size_t begin;
    size_t numel;
    cz_dtype dtype;
    void *dst;
} threaded_read;

/* Reads `count` elements from the read's element `offset`. They pass through `staging` if their
 * type changes. */
static cz_status read_part(const threaded_read *r, size_t offset, size_t count, void *staging,
                           cz_error *err)
{
    void *dst = cz_element(r->dst, r->dtype, offset);
    const bool converts = r->dtype != r->entry->dtype;
    CZ_TRY(r->source->read(r->source->context, r->entry, r->begin + offset, count,
                           converts ? staging : dst, err));
    if (converts)
        cz_convert_threaded(dst, r->dtype, staging, r->entry->dtype, count);
    return CZ_OK;
}

static size_t piece_numel(const cz_entry *entry)
{
    return PIECE_NBYTES / cz_dtype_nbytes(entry->dtype);
}

static cz_status read_piece(void *state, size_t piece, cz_error *err)
{
    const threaded_read *r = state;
    _Alignas(64) char staging[PIECE_NBYTES];
    const size_t offset = piece * piece_numel(r->entry);
    return read_part(r, offset, cz_min(piece_numel(r->entry), r->numel - offset), staging, err);
}

static cz_status read_alone(const threaded_read *r, cz_error *err)
{
    if (r->dtype == r->entry->dtype)
        return read_part(r, 0, r->numel, NULL, err);
    const size_t chunk_numel = SHARED_STAGING_NBYTES / cz_dtype_nbytes(r->entry->dtype);
    char *staging = NULL;
    cz_status status = CZ_NEW(staging, SHARED_STAGING_NBYTES, err);
    for (size_t done = 0; done < r->numel && status == CZ_OK; done += chunk_numel)
        status = read_part(r, done, cz_min(chunk_numel, r->numel - done), staging, err);
    free(staging);
    return status;
}

cz_status cz_table_read_threaded(cz_table *table, const cz_entry *entry, size_t begin, size_t numel,
                                 cz_dtype dtype, void *dst, cz_error *err)
{
    CZ_TRY(check_range(table, entry, begin, numel, err));
    if (numel <= piece_numel(entry))
        return cz_table_read(table, entry, begin, numel, dtype, dst, err);
    CZ_TRY(check_conversion(table, entry, dtype, err));
    if (table->hooks.allows_threads)
        CZ_TRY(cz_table_read(table, entry, begin, 1, dtype, dst, err));
    threaded_read r = {&table->source, entry, begin, numel, dtype, dst};
    if (!cz_table_allows_threads(table, entry))
        return read_alone(&r, err);
    return cz_parallel_for(cz_divide_up(numel, piece_numel(entry)), read_piece, &r, err);
}

cz_status cz_table_walk(cz_table *table, cz_role role, const cz_visitor *visitor, cz_error *err)
{
    if (table->hooks.walk)
        return table->hooks.walk(table->source.context, role, visitor, err);
    for (size_t i = 0; i < table->n_entries; i++) {
        const cz_entry *entry = &table->entries[i];
        const size_t numel = cz_shape_numel(&entry->shape);
        if (entry->role == role && !entry->tied_to && numel > 0)
            CZ_TRY(visitor->visit(visitor->state, entry, 0, numel, err));
    }
    return CZ_OK;
}

cz_status cz_table_verify(cz_table *table, cz_audit *audit, cz_error *err)
{
    return table->hooks.verify ? table->hooks.verify(table->source.context, audit, err) : CZ_OK;
}

cz_status cz_table_precheck(cz_table *table, size_t rank, size_t n_ranks, cz_error *err)
{
    cz_error unwanted;
    err = err ? err : &unwanted;
    cz_audit audit = {.rank = rank, .n_ranks = n_ranks};
    cz_status status = table->hooks.checks_reads ? CZ_OK : cz_table_verify(table, &audit, err);
    if (status == CZ_OK && audit.faults.count > 0)
        status = cz_fail(err, CZ_ERR_FORMAT, "%s", audit.faults.names[0]);
    cz_names_clear(&audit.faults);
    return status;
}

void cz_table_park(cz_table *table)
{
    if (table->hooks.park)
        table->hooks.park(table->source.context);
}
