#include "ckpt/export/plan.h"

#include <string.h>

#include "core/dtype.h"
#include "core/encoding.h"
#include "core/memory.h"
#include "core/numbers.h"

#define MAX_DATA_NBYTES ((size_t)1 << 53) /* Offsets stay exact in JSON, and sums cannot wrap. */

/* Python's readers refuse a whole file for one name that is not UTF-8. */
static cz_status check_name(const cz_table *table, const cz_entry *entry, cz_error *err)
{
    bool is_valid;
    CZ_TRY(cz_check_text(entry->name, strlen(entry->name), &is_valid, err));
    if (is_valid)
        return CZ_OK;
    int n_ascii = 0;
    while ((unsigned char)entry->name[n_ascii] < 0x80)
        n_ascii++;
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s: a tensor's name is not UTF-8 after \"%.*s\"; rename the tensor",
                   cz_table_name(table), n_ascii, entry->name);
}

static cz_out_tensor *first_of(const cz_out_plan *plan, const cz_entry *entry)
{
    return plan->by_entry[cz_table_index(plan->table, cz_table_untie(plan->table, entry))];
}

static cz_status add_tensor(cz_out_plan *plan, const cz_entry *entry,
                            const cz_export_options *options, cz_error *err)
{
    CZ_TRY(check_name(plan->table, entry, err));
    const cz_dtype own = cz_table_untie(plan->table, entry)->dtype;
    const cz_dtype dtype = cz_dtype_is_float(own) && !options->keep_dtypes ? options->dtype : own;
    const size_t nbytes = cz_shape_numel(&entry->shape) * cz_dtype_nbytes(dtype);
    cz_out_tensor *tensor = &plan->tensors[plan->n_tensors++];
    *tensor = (cz_out_tensor){.entry = entry, .nbytes = nbytes, .dtype = dtype};
    plan->by_entry[cz_table_index(plan->table, entry)] = tensor;

    plan->read_nbytes += entry->tied_to ? 0 : nbytes;
    plan->data_nbytes += entry->tied_to && plan->format->shares_ties ? 0 : nbytes;
    plan->header_nbytes += strlen(entry->name) + plan->format->tensor_overhead_nbytes;
    if (plan->data_nbytes > MAX_DATA_NBYTES)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "%s holds more than 2^53 bytes of weights; check its shapes",
                       cz_table_name(plan->table));
    return CZ_OK;
}

/* Fills one file after the other. A tensor is never cut, and stays with one whose bytes it uses. */
static void assign_files(cz_out_plan *plan, size_t max_nbytes)
{
    size_t filled_nbytes = 0;
    plan->n_files = 1;
    for (size_t i = 0; i < plan->n_tensors; i++) {
        cz_out_tensor *tensor = &plan->tensors[i];
        if (tensor->entry->tied_to && plan->format->shares_ties) {
            tensor->file_index = first_of(plan, tensor->entry)->file_index;
            continue;
        }
        if (tensor->nbytes > 0 && filled_nbytes > 0 &&
            filled_nbytes + tensor->nbytes > max_nbytes) {
            plan->n_files++;
            filled_nbytes = 0;
        }
        tensor->file_index = plan->n_files - 1;
        filled_nbytes += tensor->nbytes;
    }
}

static int compare_places(const void *a_pointer, const void *b_pointer)
{
    const cz_out_tensor *a = a_pointer;
    const cz_out_tensor *b = b_pointer;
    if (a->file_index != b->file_index)
        return a->file_index < b->file_index ? -1 : 1;
    return (a->entry > b->entry) - (a->entry < b->entry);
}

/* A tie comes after its first name, in the order of files too. */
static void link_tensors(cz_out_plan *plan)
{
    for (size_t i = 0; i < plan->n_tensors; i++) {
        cz_out_tensor *tensor = &plan->tensors[i];
        cz_out_file *file = &plan->files[tensor->file_index];
        if (file->n_tensors++ == 0)
            file->tensors = tensor;
        plan->by_entry[cz_table_index(plan->table, tensor->entry)] = tensor;
        if (!tensor->entry->tied_to)
            continue;
        cz_out_tensor *first = first_of(plan, tensor->entry);
        if (plan->format->shares_ties) {
            tensor->same_as = first;
        } else {
            tensor->next_copy = first->next_copy;
            first->next_copy = tensor;
        }
    }
}

cz_status cz_out_plan_make(cz_table *table, const cz_out_format *format,
                           const cz_export_options *options, cz_out_plan *plan, cz_error *err)
{
    *plan = (cz_out_plan){.table = table, .format = format};
    const size_t n_entries = cz_table_n_entries(table);
    CZ_TRY(CZ_NEW(plan->tensors, n_entries, err));
    plan->by_entry = cz_calloc(n_entries, sizeof(cz_out_tensor *), err);
    if (!plan->by_entry)
        return CZ_ERR_MEMORY;
    for (size_t i = 0; i < n_entries; i++) {
        const cz_entry *entry = cz_table_entry(table, i);
        if (entry->role == CZ_ROLE_WEIGHT && !(options->skip_ties && entry->tied_to))
            CZ_TRY(add_tensor(plan, entry, options, err));
    }
    assign_files(plan, options->max_shard_nbytes > 0 ? options->max_shard_nbytes : SIZE_MAX);
    if (plan->n_files > 1)
        qsort(plan->tensors, plan->n_tensors, sizeof *plan->tensors, compare_places);
    CZ_TRY(CZ_NEW(plan->files, plan->n_files, err));
    link_tensors(plan);
    return CZ_OK;
}

void cz_out_plan_clear(cz_out_plan *plan)
{
    for (size_t i = 0; plan->files && i < plan->n_files; i++)
        cz_file_close(plan->files[i].file);
    free(plan->files);
    free((void *)plan->by_entry);
    free(plan->tensors);
    *plan = (cz_out_plan){0};
}
