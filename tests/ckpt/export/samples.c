#include "tests/ckpt/export/samples.h"

#include <pthread.h>
#include <string.h>

#include "ckpt/formats/hdf5/read.h"
#include "ckpt/formats/safetensors/safetensors.h"
#include "ckpt/formats/torch/table.h"
#include "core/dtype.h"
#include "core/folders.h"
#include "core/text.h"

#define MAX_CUTS 5

typedef struct sample {
    cz_table *table;
    test_rng rng;
    pthread_t owner;
} sample;

typedef struct piece {
    const cz_entry *entry;
    size_t begin;
    size_t numel;
} piece;

/* An entry's key is the address of its data. */
static cz_status read_sample(void *context, const cz_entry *entry, size_t begin, size_t numel,
                             void *dst, cz_error *err)
{
    const sample *s = context;
    if (!pthread_equal(s->owner, pthread_self()) || entry->tied_to)
        return cz_fail(err, CZ_ERR_ARGUMENT, "read on another thread, or under a second name");
    const char *data = NULL;
    memcpy((void *)&data, &entry->key, sizeof data);
    memcpy(dst, cz_element(data, entry->dtype, begin), numel * cz_dtype_nbytes(entry->dtype));
    return CZ_OK;
}

static cz_status walk_sample(void *context, cz_role role, const cz_visitor *visitor, cz_error *err)
{
    sample *s = context;
    piece *pieces = scratch_alloc(cz_table_n_entries(s->table) * (MAX_CUTS + 1), sizeof *pieces);
    size_t n_pieces = 0;
    for (size_t i = 0; i < cz_table_n_entries(s->table); i++) {
        const cz_entry *entry = cz_table_entry(s->table, i);
        const size_t numel =
            entry->role == role && !entry->tied_to ? cz_shape_numel(&entry->shape) : 0;
        for (size_t begin = 0, n_cuts = rng_below(&s->rng, MAX_CUTS + 1); begin < numel; n_cuts--) {
            const size_t count = n_cuts > 0 ? 1 + rng_below(&s->rng, numel - begin) : numel - begin;
            /* An even seed keeps the order, in which pieces can be joined. */
            const size_t place = s->rng.seed % 2 ? rng_below(&s->rng, n_pieces + 1) : n_pieces;
            pieces[n_pieces++] = pieces[place];
            pieces[place] = (piece){entry, begin, count};
            begin += count;
        }
    }
    for (const piece *p = pieces; p < pieces + n_pieces; p++)
        CZ_TRY(visitor->visit(visitor->state, p->entry, p->begin, p->numel, err));
    return CZ_OK;
}

cz_table *sample_table(uint64_t seed)
{
    sample *s = scratch_alloc(1, sizeof *s);
    *s = (sample){.rng = {seed, 0}, .owner = pthread_self()};
    const cz_source source = {sizeof source, "the sample", s, read_sample, NULL};
    assert_ok(cz_table_create(&source, &s->table, &err));
    cz_table_set_hooks(s->table, &(cz_table_hooks){.walk = walk_sample});
    return s->table;
}

void sample_add(cz_table *table, const char *name, cz_dtype dtype, cz_shape shape, const void *data)
{
    const size_t nbytes = cz_shape_numel(&shape) * cz_dtype_nbytes(dtype);
    uint64_t *words = scratch_alloc(nbytes / 8 + 1, 8);
    const uint64_t seed = cz_hash_bytes(0, name, strlen(name));
    for (size_t i = 0; i <= nbytes / 8; i++)
        words[i] = cz_mix(seed, i) & (dtype == CZ_BOOL ? 0x0101010101010101U : UINT64_MAX);
    if (data)
        memcpy(words, data, nbytes);
    const cz_entry entry = {sizeof entry, name, .dtype = dtype, .shape = shape,
                            .key = (uintptr_t)words};
    assert_ok(cz_table_add(table, &entry, &err));
}

static cz_entry copy_of(cz_table *table, const char *name)
{
    const cz_entry *entry = cz_table_find(table, name, CZ_ROLE_WEIGHT);
    if (!entry)
        test_fail("there is no tensor \"%s\"", name);
    return *entry;
}

void sample_tie(cz_table *table, const char *name, const char *first)
{
    cz_entry entry = copy_of(table, first);
    entry.name = name;
    entry.tied_to = first;
    assert_ok(cz_table_add(table, &entry, &err));
}

static cz_shape random_shape(test_rng *rng, size_t max_numel)
{
    cz_shape shape = {.n_dims = rng_below(rng, 4)};
    size_t room = rng_chance(rng, 0.5) ? max_numel : cz_min(max_numel, 20);
    for (size_t i = 0; i < shape.n_dims; i++) {
        shape.dims[i] = rng_chance(rng, 0.05) ? 0 : 1 + rng_below(rng, room);
        room /= cz_max(shape.dims[i], 1);
    }
    return shape;
}

cz_table *random_table(uint64_t seed, size_t n_tensors, size_t max_numel)
{
    static const char *const stems[] = {"h.0.weight", "a \"b\"\n\\", "größe", "in/a/group", "%s"};
    test_rng rng = {cz_mix(seed, 0), 0};
    cz_table *table = sample_table(seed);
    for (size_t i = 0; i < n_tensors; i++) {
        const char *name = scratch_format("%s%zu", stems[rng_below(&rng, CZ_LENGTH(stems))], i);
        if (i > 0 && rng_chance(&rng, 0.2)) {
            const size_t first = rng_below(&rng, cz_table_n_entries(table));
            sample_tie(table, name, cz_table_entry(table, first)->name);
            continue;
        }
        const cz_dtype dtype = (cz_dtype)rng_below(&rng, rng_chance(&rng, 0.5) ? 3 : CZ_BOOL + 1);
        sample_add(table, name, dtype, random_shape(&rng, max_numel), NULL);
        cz_entry moment = copy_of(table, name);
        moment.role = CZ_ROLE_EXP_AVG;
        if (rng_chance(&rng, 0.2))
            assert_ok(cz_table_add(table, &moment, &err));
    }
    return table;
}

cz_table *open_output(const char *path)
{
    cz_table *table = NULL;
    if (cz_ends_with(path, ".safetensors"))
        assert_ok(cz_safetensors_open(cz_system_fs(), path, &table, &err));
    else if (cz_ends_with(path, ".h5"))
        assert_ok(cz_hdf5_open_table(cz_system_fs(), path, &table, &err));
    else
        assert_ok(cz_torch_open_table(cz_system_fs(), path, &table, &err));
    return table;
}

void assert_tensor_exported(cz_table *source, const cz_entry *entry, cz_table *output,
                            const cz_export_options *options)
{
    const cz_entry *written = cz_table_find(output, entry->name, CZ_ROLE_WEIGHT);
    if (!written)
        test_fail("%s lacks \"%s\"", cz_table_name(output), entry->name);
    const bool keeps = options->keep_dtypes || !cz_dtype_is_float(entry->dtype);
    const cz_dtype dtype = keeps ? entry->dtype : options->dtype;
    assert_int_equal(written->dtype, dtype);
    assert_true(cz_shape_equal(&written->shape, &entry->shape));

    const size_t numel = cz_shape_numel(&entry->shape);
    void *expected = test_malloc(numel * 8 + 1);
    void *actual = test_malloc(numel * 8 + 1);
    assert_ok(
        cz_table_read(source, cz_table_untie(source, entry), 0, numel, dtype, expected, &err));
    assert_ok(cz_table_read(output, written, 0, numel, dtype, actual, &err));
    if (memcmp(actual, expected, numel * cz_dtype_nbytes(dtype)) != 0)
        test_fail("\"%s\" differs in %s", entry->name, cz_table_name(output));
    test_free(actual);
    test_free(expected);

    const bool shares = entry->tied_to && !cz_ends_with(cz_table_name(output), ".safetensors");
    if (shares && numel > 0)
        assert_ptr_equal(
            cz_table_untie(output, written),
            cz_table_untie(output, cz_table_find(output, entry->tied_to, CZ_ROLE_WEIGHT)));
}

void assert_exported(cz_table *source, const char *path, const cz_export_options *options)
{
    cz_table *output = open_output(path);
    size_t n_expected = 0;
    for (size_t i = 0; i < cz_table_n_entries(source); i++) {
        const cz_entry *entry = cz_table_entry(source, i);
        if (entry->role != CZ_ROLE_WEIGHT || (options->skip_ties && entry->tied_to))
            continue;
        assert_tensor_exported(source, entry, output, options);
        n_expected++;
    }
    assert_int_equal(cz_table_n_entries(output), n_expected);
    assert_ok(cz_table_precheck(output, 0, 1, &err));
    cz_table_close(output);
}

const char *snapshot(const char *path)
{
    if (!cz_is_folder(cz_system_fs(), path)) {
        size_t nbytes = 0;
        const char *bytes = read_file(path, &nbytes);
        return scratch_format("%zx", (size_t)cz_hash_bytes(0, bytes, nbytes));
    }
    cz_names names = {0};
    assert_ok(cz_list_folder(cz_system_fs(), path, &names, &err));
    const char *text = "";
    for (size_t i = 0; i < names.count; i++)
        text = scratch_format("%s%s(%s) ", text, names.names[i],
                              snapshot(scratch_format("%s/%s", path, names.names[i])));
    cz_names_clear(&names);
    return text;
}
