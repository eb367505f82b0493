/* Tables, beyond what czero/table.h offers. */
#ifndef CZ_CKPT_TABLE_TABLE_H
#define CZ_CKPT_TABLE_TABLE_H

#include <czero/table.h>

#include "ckpt/table/audit.h"

#define CZ_N_ROLES 3

/* How the message about any damaged file of a checkpoint ends. */
#define CZ_RESTORE_HINT "; restore it from a copy, or use an earlier tag"

/* The source's name, for messages. */
const char *cz_table_name(const cz_table *table);

size_t cz_table_index(const cz_table *table, const cz_entry *entry);

/* For a tied entry, the first entry of its tensor. For any other, the entry itself. */
const cz_entry *cz_table_untie(const cz_table *table, const cz_entry *entry);

/* Is told of elements [begin, begin + numel) of an entry. It reads them in order, or not at all. */
typedef struct cz_visitor {
    cz_status (*visit)(void *state, const cz_entry *entry, size_t begin, size_t numel,
                       cz_error *err);
    void *state;
} cz_visitor;

/* What a source that lies in files adds to its read function. Each is optional, and takes the
 * source's context. The functions below say what they do. */
typedef struct cz_table_hooks {
    cz_status (*walk)(void *context, cz_role role, const cz_visitor *visitor, cz_error *err);
    cz_status (*verify)(void *context, cz_audit *audit, cz_error *err);
    void (*park)(void *context);
    bool checks_reads; /* Every read is checked against checksums, wherever it falls. */
    bool (*allows_threads)(void *context, const cz_entry *entry);
} cz_table_hooks;

void cz_table_set_hooks(cz_table *table, const cz_table_hooks *hooks);

/* Has the table call `release` when it is closed, after its source: for what that borrows. */
void cz_table_adopt(cz_table *table, void (*release)(void *owned), void *owned);

/* Whether several threads may now read the entry at once, in its own type. Ask straight after a
 * read of it, which may have had to open a file. */
bool cz_table_allows_threads(const cz_table *table, const cz_entry *entry);

/* cz_table_read() on all threads. They share the conversion, and also the reading if the source
 * allows. Any other source is read on the caller's thread. */
cz_status cz_table_read_threaded(cz_table *table, const cz_entry *entry, size_t begin, size_t numel,
                                 cz_dtype dtype, void *dst, cz_error *err);

/* Visits every element of a role once, a tied tensor under its first name only, in the order that
 * is cheapest to read: one file after the other. No piece is empty. Once it has returned CZ_OK, all
 * that the visitor read has passed whatever checksums the files hold. */
cz_status cz_table_walk(cz_table *table, cz_role role, const cz_visitor *visitor, cz_error *err);

/* Checks all the files behind the table. Bad ones go into the audit, and are no failure. */
cz_status cz_table_verify(cz_table *table, cz_audit *audit, cz_error *err);

/* Makes reads outside a walk safe, once each of the ranks has called it. A source whose checksums
 * cover more than a read takes, as PyTorch's do, checks its part of the files here. */
cz_status cz_table_precheck(cz_table *table, size_t rank, size_t n_ranks, cz_error *err);

/* Gives up open files and caches until the next read. */
void cz_table_park(cz_table *table);

#endif
