#include "tests/fuzz/fuzz.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/formats/torch/file.h"
#include "ckpt/formats/torch/table.h"
#include "core/dtype.h"
#include "core/numbers.h"

/* A few bytes can describe a huge tensor or an endless tree, so only a part is read. */
#define MAX_READ_NUMEL 256
#define MAX_VALUES 512

void fuzz_require_at(bool holds, const char *condition, const char *file, int line)
{
    if (holds)
        return;
    fprintf(stderr, "%s:%d: %s does not hold\n", file, line, condition);
    abort();
}

static int open_input(void *context, const char *path, cz_open_mode mode, int *handle)
{
    (void)path;
    fuzz_require(mode == CZ_OPEN_READ);
    ((fuzz_input *)context)->n_open++;
    *handle = 0;
    return 0;
}

static int close_input(void *context, int handle)
{
    (void)handle;
    ((fuzz_input *)context)->n_open--;
    return 0;
}

static int read_input(void *context, int handle, size_t offset, void *dst, size_t nbytes,
                      size_t *moved)
{
    (void)handle;
    const fuzz_input *input = context;
    *moved = offset < input->nbytes ? cz_min(nbytes, input->nbytes - offset) : 0;
    if (*moved > 0)
        memcpy(dst, input->data + offset, *moved);
    return 0;
}

static int stat_input(void *context, const char *path, cz_path_info *info)
{
    (void)path;
    *info = (cz_path_info){CZ_PATH_FILE, ((const fuzz_input *)context)->nbytes};
    return 0;
}

cz_fs fuzz_fs(fuzz_input *input)
{
    return (cz_fs){.context = input,
                   .max_io_nbytes = CZ_GIB,
                   .open = open_input,
                   .close = close_input,
                   .read = read_input,
                   .stat = stat_input};
}

bool fuzz_succeeded(cz_status status, const cz_error *err)
{
    if (status == CZ_OK)
        return true;
    fuzz_require(status == CZ_ERR_FORMAT || status == CZ_ERR_UNSUPPORTED);
    fuzz_require(err->status == status && strstr(err->message, FUZZ_PATH));
    return false;
}

void fuzz_values(const cz_value *root, void (*visit)(void *state, const cz_value *value),
                 void *state)
{
    const cz_value *queue[MAX_VALUES] = {root};
    size_t n_queued = 1;
    for (size_t i = 0; i < n_queued; i++) {
        const cz_value *value = queue[i];
        const char *text = cz_value_text(value);
        cz_shape shape;
        size_t size;
        double number;
        fuzz_require(!text || strlen(text) < CZ_MIB);
        fuzz_require(!cz_value_size(value, &size) || cz_value_number(value, &number));
        fuzz_require(!cz_value_shape(value, &shape) || shape.n_dims == cz_value_count(value));
        if (visit)
            visit(state, value);

        const cz_value *others[] = {cz_value_arguments(value), cz_value_get(value, "scale")};
        for (size_t k = 0; k < CZ_LENGTH(others) && n_queued < MAX_VALUES; k++) {
            if (others[k])
                queue[n_queued++] = others[k];
        }
        for (size_t k = 0; k < cz_value_count(value) && n_queued < MAX_VALUES; k++)
            queue[n_queued++] = cz_value_item(value, k);
    }
}

static cz_status read_start(void *table, const cz_entry *entry, size_t begin, size_t numel,
                            cz_error *err)
{
    uint64_t elements[MAX_READ_NUMEL];
    return cz_table_read(table, entry, begin, cz_min(numel, MAX_READ_NUMEL), entry->dtype, elements,
                         err);
}

void fuzz_table(cz_table *table, const fuzz_input *input)
{
    cz_error err;
    cz_audit audit = {0};
    const cz_visitor visitor = {read_start, table};
    const bool walks = fuzz_succeeded(cz_table_walk(table, CZ_ROLE_WEIGHT, &visitor, &err), &err);
    cz_table_park(table);
    fuzz_require(input->n_open == 0);
    fuzz_require(cz_table_verify(table, &audit, &err) == CZ_OK);
    fuzz_require(walks || audit.faults.count == 1 || audit.n_unchecked == 1);
    cz_names_clear(&audit.faults);
    cz_table_close(table);
}

/* A tensor's last elements must be the same in one read as when the very last is read alone. */
static void read_end(void *file, const cz_value *value)
{
    cz_error err;
    cz_torch_tensor tensor;
    if (cz_value_type_of(value) != CZ_VALUE_TENSOR ||
        !fuzz_succeeded(cz_torch_describe(file, value, "a tensor", &tensor, &err), &err))
        return;
    const size_t numel = cz_shape_numel(&tensor.shape);
    const size_t count = cz_min(numel, MAX_READ_NUMEL);
    const size_t width = cz_dtype_nbytes(tensor.dtype);
    uint64_t run[MAX_READ_NUMEL];
    uint64_t last = 0;
    if (count > 0 &&
        fuzz_succeeded(cz_torch_read(file, &tensor, numel - 1, 1, &last, &err), &err) &&
        fuzz_succeeded(cz_torch_read(file, &tensor, numel - count, count, run, &err), &err))
        fuzz_require(memcmp((const char *)run + (count - 1) * width, &last, width) == 0);
}

void fuzz_torch_file(fuzz_input *input)
{
    const cz_fs fs = fuzz_fs(input);
    cz_error err;
    cz_torch_file *file = NULL;
    cz_table *table = NULL;
    if (fuzz_succeeded(cz_torch_open(&fs, FUZZ_PATH, &file, &err), &err)) {
        fuzz_values(cz_torch_root(file), read_end, file);
        cz_torch_close(file);
        if (fuzz_succeeded(cz_torch_open_table(&fs, FUZZ_PATH, &table, &err), &err))
            fuzz_table(table, input);
    }
    fuzz_require(input->n_open == 0);
}
