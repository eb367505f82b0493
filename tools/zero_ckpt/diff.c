#include "core/dtype.h"
#include "core/memory.h"
#include "core/text.h"
#include "tools/zero_ckpt/commands.h"
#include "tools/zero_ckpt/compare.h"
#include "tools/zero_ckpt/input.h"

static const char *const role_names[] = {"weight", "exp_avg", "exp_avg_sq"};

typedef struct diff {
    bool json;
    cz_ckpt_input inputs[2];
    size_t walked; /* Which of them `differences` goes by. */
    size_t n_roles;
    cz_difference *differences;
    size_t n_tensors;
    size_t n_differing;
} diff;

/* A tensor that differs. It may be on one side only. */
typedef struct finding {
    const cz_entry *entries[2];
    const cz_difference *values; /* NULL unless both have one shape. */
} finding;

static void print_json_finding(const diff *d, const cz_entry *entry, const finding *f)
{
    printf("%s\n    {\"name\": ", d->n_differing > 0 ? "," : "");
    cz_print_json_text(entry->name);
    const char *kind = !f->entries[1]   ? "only_in_a"
                       : !f->entries[0] ? "only_in_b"
                       : f->values      ? "values"
                                        : "shape";
    printf(", \"role\": \"%s\", \"difference\": \"%s\"", role_names[entry->role], kind);
    for (size_t i = 0; i < 2; i++) {
        if (f->entries[i])
            printf(", \"shape_%c\": %s, \"dtype_%c\": \"%s\"", "ab"[i],
                   cz_shape_text(&f->entries[i]->shape).text, "ab"[i],
                   cz_dtype_name(f->entries[i]->dtype));
    }
    if (f->values)
        printf(", \"differing_elements\": %zu, \"not_finite\": %zu, \"max_abs_difference\": %s",
               f->values->n_differing, f->values->n_not_finite,
               cz_double_text(f->values->largest).text);
    printf("}");
}

static void print_values(const cz_entry *a, const cz_entry *b, const cz_difference *values)
{
    printf("%s of %s elements differ", cz_count_text(values->n_differing).text,
           cz_count_text(cz_shape_numel(&a->shape)).text);
    if (values->n_differing > values->n_not_finite)
        printf(", by up to %.3g", values->largest);
    if (values->n_not_finite > 0)
        printf(", %s with a NaN or an infinity", cz_count_text(values->n_not_finite).text);
    if (a->dtype != b->dtype)
        printf(" (%s and %s)", cz_dtype_name(a->dtype), cz_dtype_name(b->dtype));
}

static void print_text_finding(const cz_entry *entry, const finding *f)
{
    const cz_entry *a = f->entries[0];
    const cz_entry *b = f->entries[1];
    cz_print_cell(entry->name, 0);
    if (entry->role != CZ_ROLE_WEIGHT)
        printf(" (%s)", role_names[entry->role]);
    printf(": ");
    if (!a || !b)
        printf("only in %s", a ? "A" : "B");
    else if (f->values)
        print_values(a, b, f->values);
    else
        printf("%s in A, %s in B", cz_shape_text(&a->shape).text, cz_shape_text(&b->shape).text);
    if ((!a || !b) && entry->tied_to) {
        printf(", as another name of ");
        cz_print_cell(entry->tied_to, 0);
    }
    printf("\n");
}

/* Prints the entries of one side that differ, but none that the first side has printed. */
static void print_side(diff *d, size_t side)
{
    const cz_table *table = d->inputs[side].table;
    for (size_t i = 0; i < cz_table_n_entries(table); i++) {
        const cz_entry *entry = cz_table_entry(table, i);
        const cz_entry *match = cz_table_find(d->inputs[!side].table, entry->name, entry->role);
        if (entry->role >= d->n_roles || (side == 1 && match))
            continue;
        finding f = {.entries = {side ? match : entry, side ? entry : match}};
        if (match && cz_shape_equal(&entry->shape, &match->shape)) {
            const cz_table *walked = d->inputs[d->walked].table;
            f.values = &d->differences[cz_table_index(walked, f.entries[d->walked])];
        }
        d->n_tensors++;
        if (f.values && f.values->n_differing == 0)
            continue;
        if (d->json)
            print_json_finding(d, entry, &f);
        else
            print_text_finding(entry, &f);
        d->n_differing++;
    }
}

static void print_json(diff *d)
{
    printf("{\n  \"a\": ");
    cz_print_json_text(cz_ckpt_input_path(&d->inputs[0]));
    printf(",\n  \"b\": ");
    cz_print_json_text(cz_ckpt_input_path(&d->inputs[1]));
    printf(",\n  \"with_moments\": %s,\n  \"differences\": [", d->n_roles > 1 ? "true" : "false");
    print_side(d, 0);
    print_side(d, 1);
    printf("%s],\n  \"tensors\": %zu,\n  \"equal\": %s\n}\n", d->n_differing > 0 ? "\n  " : "",
           d->n_tensors, d->n_differing > 0 ? "false" : "true");
}

static void print_text(diff *d)
{
    const char *moments = d->n_roles > 1 ? ", moments included" : "";
    print_side(d, 0);
    print_side(d, 1);
    if (d->n_differing > 0)
        printf("%zu of %zu tensors differ%s\n", d->n_differing, d->n_tensors, moments);
    else
        printf("all %zu tensors are equal%s\n", d->n_tensors, moments);
}

static size_t n_ranks(const cz_ckpt_input *input)
{
    return input->ckpt ? input->ckpt->n_ranks : 0;
}

cz_status cz_diff(const cz_ckpt_args *request, bool *is_good, cz_error *err)
{
    diff d = {.json = request->json, .n_roles = 1};
    cz_ckpt_input *inputs = d.inputs;
    cz_status status;

    for (size_t i = 0; i < 2; i++)
        CZ_TRY_CLEANUP(cz_ckpt_input_open(request->paths[i], request->tags[i], &inputs[i], err));
    if (!request->weights_only && cz_ckpt_input_has_moments(&inputs[0]) &&
        cz_ckpt_input_has_moments(&inputs[1]))
        d.n_roles = CZ_N_ROLES;
    d.walked = n_ranks(&inputs[1]) > n_ranks(&inputs[0]);
    cz_table *walked = inputs[d.walked].table;
    CZ_TRY_CLEANUP(CZ_NEW(d.differences, cz_table_n_entries(walked), err));
    CZ_TRY_CLEANUP(cz_compare(walked, inputs[!d.walked].table, d.n_roles, request->console,
                              d.differences, err));
    if (d.json)
        print_json(&d);
    else
        print_text(&d);
    *is_good = d.n_differing == 0;

cleanup:
    free(d.differences);
    cz_ckpt_input_close(&inputs[1]);
    cz_ckpt_input_close(&inputs[0]);
    return status;
}
