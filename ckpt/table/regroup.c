#include "ckpt/table/regroup.h"

#include "core/dtype.h"
#include "core/memory.h"
#include "core/numbers.h"

/* Elements that one input has in common with one output. */
typedef struct span {
    const cz_entry *input;
    size_t input_begin;
    size_t output; /* An index in the table. */
    size_t output_begin;
    size_t numel;
} span;

/* The spans of an input are adjacent, and so are those of an output, whose key is its first. */
struct cz_regrouping {
    cz_table *source;
    cz_table *table;
    span *spans;
    size_t n_spans;
    size_t capacity;
    size_t *first_spans; /* By entry of the source: one more than the index, or 0. */
};

static cz_status read_spans(void *context, const cz_entry *entry, size_t begin, size_t numel,
                            void *dst, cz_error *err)
{
    const cz_regrouping *r = context;
    char *next = dst;
    const size_t end = begin + numel;
    for (const span *s = &r->spans[entry->key]; begin < end; s++) {
        const size_t span_end = cz_min(end, s->output_begin + s->numel);
        if (span_end <= begin)
            continue;
        CZ_TRY(cz_table_read(r->source, s->input, s->input_begin + (begin - s->output_begin),
                             span_end - begin, entry->dtype, next, err));
        next += (span_end - begin) * cz_dtype_nbytes(entry->dtype);
        begin = span_end;
    }
    return CZ_OK;
}

typedef struct relay {
    const cz_regrouping *regrouping;
    const cz_visitor *visitor;
} relay;

static cz_status relay_piece(void *state, const cz_entry *input, size_t begin, size_t numel,
                             cz_error *err)
{
    const relay *to = state;
    const cz_regrouping *r = to->regrouping;
    const size_t first = r->first_spans[cz_table_index(r->source, input)];
    if (first == 0)
        return CZ_OK;
    const size_t end = begin + numel;
    for (const span *s = &r->spans[first - 1]; begin < end; s++) {
        const size_t span_end = cz_min(end, s->input_begin + s->numel);
        if (span_end <= begin)
            continue;
        CZ_TRY(to->visitor->visit(to->visitor->state, cz_table_entry(r->table, s->output),
                                  s->output_begin + (begin - s->input_begin), span_end - begin,
                                  err));
        begin = span_end;
    }
    return CZ_OK;
}

static cz_status walk_spans(void *context, cz_role role, const cz_visitor *visitor, cz_error *err)
{
    const cz_regrouping *r = context;
    relay to = {r, visitor};
    return cz_table_walk(r->source, role, &(cz_visitor){relay_piece, &to}, err);
}

static void park_source(void *context)
{
    const cz_regrouping *r = context;
    cz_table_park(r->source);
}

static void release(void *context)
{
    cz_regrouping *r = context;
    free(r->first_spans);
    free(r->spans);
    free(r);
}

cz_status cz_regrouping_create(cz_table *source, cz_regrouping **regrouping, cz_table **table,
                               cz_error *err)
{
    *table = NULL;
    cz_regrouping *r = NULL;
    CZ_TRY(CZ_NEW(r, 1, err));
    if (CZ_NEW(r->first_spans, cz_table_n_entries(source), err) != CZ_OK) {
        release(r);
        return CZ_ERR_MEMORY;
    }
    const cz_source spans = {sizeof spans, cz_table_name(source), r, read_spans, release};
    CZ_TRY(cz_table_create(&spans, table, err));
    cz_table_set_hooks(*table, &(cz_table_hooks){.walk = walk_spans, .park = park_source});
    r->source = source;
    r->table = *table;
    *regrouping = r;
    return CZ_OK;
}

static cz_status add_span(cz_regrouping *r, const span *s, cz_error *err)
{
    CZ_TRY(CZ_RESERVE(r->spans, r->capacity, r->n_spans + 1, err));
    r->spans[r->n_spans++] = *s;
    if (s->input_begin == 0)
        r->first_spans[cz_table_index(r->source, s->input)] = r->n_spans;
    return CZ_OK;
}

cz_status cz_regrouping_add(cz_regrouping *regrouping, const cz_entry *const *inputs,
                            const cz_entry *outputs, size_t n_outputs, cz_error *err)
{
    size_t used_numel = 0; /* Of the input that `inputs` has reached. */
    for (size_t i = 0; i < n_outputs; i++) {
        cz_entry entry = **inputs;
        entry.name = outputs[i].name;
        entry.shape = outputs[i].shape;
        entry.key = regrouping->n_spans;
        const size_t index = cz_table_n_entries(regrouping->table);
        CZ_TRY(cz_table_add(regrouping->table, &entry, err));

        const size_t numel = cz_shape_numel(&entry.shape);
        for (size_t at = 0; at < numel;) {
            const size_t n_left = cz_shape_numel(&(*inputs)->shape) - used_numel;
            const span s = {*inputs, used_numel, index, at, cz_min(n_left, numel - at)};
            CZ_TRY(add_span(regrouping, &s, err));
            at += s.numel;
            used_numel += s.numel;
            if (s.numel == n_left) {
                inputs++;
                used_numel = 0;
            }
        }
    }
    return CZ_OK;
}
