#include "tests/ckpt/formats/deepspeed/cases.h"

#include "core/dtype.h"

const char *case_tag(const char *name, const char *tag)
{
    const char *dir = scratch_format(CASES_DIR "/%s/checkpoint", name);
    if (!tag && cz_holds_file(cz_system_fs(), dir, "latest"))
        tag = read_file(scratch_format("%s/latest", dir), NULL);
    return scratch_format("%s/%s", dir, tag ? tag : list_folder(dir));
}

cz_ckpt *open_case(const char *name)
{
    cz_ckpt *ckpt = NULL;
    assert_ok(cz_ckpt_open(case_tag(name, NULL), NULL, &ckpt, &err));
    return ckpt;
}

void copy_file(const char *from, const char *to)
{
    size_t nbytes = 0;
    const char *bytes = read_file(from, &nbytes);
    write_file(to, bytes, nbytes);
}

cz_names list_names(const char *dir)
{
    cz_names names = {0};
    assert_ok(cz_list_folder(cz_system_fs(), dir, &names, &err));
    return names;
}

const char *copy_tag(const char *dir, const char *as)
{
    const char *copy = scratch_format("%s/%s", scratch_folder(), as ? as : cz_base_name(dir));
    assert_ok(cz_make_folders(cz_system_fs(), copy, &err));
    cz_names names = list_names(dir);
    for (size_t i = 0; i < names.count; i++)
        copy_file(scratch_format("%s/%s", dir, names.names[i]),
                  scratch_format("%s/%s", copy, names.names[i]));
    cz_names_clear(&names);
    return copy;
}

typedef struct gatherer {
    cz_table *table;
    void **values;
    size_t *n_seen; /* Pieces of a tensor come in order, since ranks do. */
} gatherer;

static cz_status gather(void *state, const cz_entry *entry, size_t begin, size_t numel,
                        cz_error *err)
{
    const gatherer *g = state;
    const size_t index = cz_table_index(g->table, entry);
    assert_true(numel > 0);
    assert_int_equal(begin, g->n_seen[index]);
    g->n_seen[index] += numel;
    return cz_table_read(g->table, entry, begin, numel, entry->dtype,
                         cz_element(g->values[index], entry->dtype, begin), err);
}

cz_status walk_role(cz_table *table, cz_role role, void ***values, cz_error *err)
{
    const size_t n_entries = cz_table_n_entries(table);
    gatherer g = {table, scratch_alloc(n_entries, sizeof(void *)),
                  scratch_alloc(n_entries, sizeof(size_t))};
    for (size_t i = 0; i < n_entries; i++) {
        const cz_entry *entry = cz_table_entry(table, i);
        if (entry->role == role)
            g.values[i] =
                scratch_alloc(cz_shape_numel(&entry->shape), cz_dtype_nbytes(entry->dtype));
    }
    CZ_TRY(cz_table_walk(table, role, &(cz_visitor){gather, &g}, err));
    for (size_t i = 0; i < n_entries; i++) {
        const cz_entry *entry = cz_table_entry(table, i);
        const bool is_due = entry->role == role && !entry->tied_to;
        assert_int_equal(g.n_seen[i], is_due ? cz_shape_numel(&entry->shape) : 0);
    }
    if (values)
        *values = g.values;
    return CZ_OK;
}

cz_status consolidate(const cz_fs *fs, const char *dir, cz_error *err)
{
    cz_ckpt *ckpt = NULL;
    CZ_TRY(cz_ckpt_open_on(fs, dir, NULL, &ckpt, err));
    const cz_status status = walk_role(ckpt->table, CZ_ROLE_WEIGHT, NULL, err);
    cz_ckpt_close(ckpt);
    return status;
}
