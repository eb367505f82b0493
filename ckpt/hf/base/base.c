#include "ckpt/hf/base/base.h"

#include <math.h>
#include <string.h>

#include "ckpt/hf/conversions.h"
#include "ckpt/hf/model_config.h"
#include "ckpt/hf/open.h"
#include "core/dtype.h"
#include "core/memory.h"
#include "core/name_map.h"
#include "core/numbers.h"

#define SAMPLE_NUMEL 256
#define MAX_PREFIX_DEPTH 8
#define AMBIGUOUS SIZE_MAX

static bool fits_16_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (bits & 0x1fff) == 0;
}

/* The bound leaves room for a rounding to fp16 and then one to bf16, and for fp16's subnormals. */
bool cz_is_same_weight(float a, float b)
{
    if (a == b || (isnan(a) && isnan(b)))
        return true;
    return (fits_16_bits(a) || fits_16_bits(b)) &&
           fabsf(a - b) <= 0x1.4p-8F * fminf(fabsf(a), fabsf(b)) + 0x1p-24F;
}

cz_status cz_begin_alike(cz_table *table_a, const cz_entry *a, cz_table *table_b, const cz_entry *b,
                         bool *out, cz_error *err)
{
    *out = true;
    if (!cz_dtype_is_float(a->dtype) || !cz_dtype_is_float(b->dtype))
        return CZ_OK;
    float left[SAMPLE_NUMEL];
    float right[SAMPLE_NUMEL];
    const size_t numel = cz_min(SAMPLE_NUMEL, cz_shape_numel(&a->shape));
    CZ_TRY(cz_table_read(table_a, a, 0, numel, CZ_FP32, left, err));
    CZ_TRY(cz_table_read(table_b, b, 0, numel, CZ_FP32, right, err));
    for (size_t i = 0; i < numel; i++)
        *out &= cz_is_same_weight(left[i], right[i]);
    return CZ_OK;
}

/* A tie holds unless the config denies it, or the file has two such tensors that differ. */
static cz_status find_tie(cz_base *base, cz_tie tie, cz_error *err)
{
    if (!base->is_own && cJSON_IsFalse(cz_json_get(base->config, "tie_word_embeddings")))
        return CZ_OK;
    const cz_entry *first = NULL;
    for (size_t i = 0; i < cz_table_n_entries(base->table); i++) {
        const cz_entry *entry = cz_table_entry(base->table, i);
        if (entry->role != CZ_ROLE_WEIGHT || cz_name_tie(entry->name) != tie)
            continue;
        bool alike = !first || cz_shape_equal(&first->shape, &entry->shape);
        if (first && base->is_own)
            alike = cz_table_untie(base->table, entry) == first;
        else if (first && alike)
            CZ_TRY(cz_begin_alike(base->table, first, base->table, entry, &alike, err));
        if (!alike)
            return CZ_OK;
        if (!first)
            first = cz_table_untie(base->table, entry);
    }
    base->tied[tie] = first;
    return CZ_OK;
}

static cz_status survey(cz_base *base, cz_error *err)
{
    for (size_t i = 0; i < cz_table_n_entries(base->table); i++) {
        const cz_entry *entry = cz_table_entry(base->table, i);
        CZ_TRY(cz_name_check(entry->name, cz_table_name(base->table), err));
        if (entry->role != CZ_ROLE_WEIGHT)
            continue;
        CZ_TRY(cz_names_add(&base->plain_names, cz_name_plain(entry->name).text, err));
        const char *plain = base->plain_names.names[base->plain_names.count - 1];
        const bool is_taken = cz_name_map_get(&base->by_plain_name, plain, NULL);
        CZ_TRY(cz_name_map_put(&base->by_plain_name, plain, is_taken ? AMBIGUOUS : i, err));
    }
    CZ_TRY(find_tie(base, CZ_TIE_EMBEDDING, err));
    return find_tie(base, CZ_TIE_HEAD_BIAS, err);
}

bool cz_base_has_weights(const cz_fs *fs, const char *path)
{
    char *weights = NULL;
    if (!path)
        return false;
    const bool has = !cz_is_folder(fs, path) ||
                     cz_weights_find(fs, path, &weights, NULL) != CZ_OK || weights != NULL;
    free(weights);
    return has;
}

cz_status cz_base_open(const cz_ckpt *ckpt, const char *path, cz_base *base, cz_error *err)
{
    cz_status status = cz_weights_open(ckpt->fs, path, &base->table, err);
    if (status == CZ_OK)
        status = cz_model_json_load(ckpt->fs, path, CZ_MODEL_CONFIG_FILE, &base->config, err);
    cz_error_prefix(status, err, "--base is a model's folder or file on this machine");
    CZ_TRY(status);
    bool is_borrowed = false;
    CZ_TRY(cz_convert_names(ckpt, CZ_NAMING_MODEL, &base->table, &is_borrowed, err));
    return survey(base, err);
}

cz_status cz_base_adopt(const cz_ckpt *ckpt, cz_base *base, cz_error *err)
{
    base->is_own = true;
    CZ_TRY(cz_model_json_load(ckpt->fs, ckpt->files_dir, CZ_MODEL_CONFIG_FILE, &base->config, err));
    return survey(base, err);
}

void cz_base_close(cz_base *base)
{
    if (!base->is_attached)
        cz_table_close(base->table);
    cz_name_map_clear(&base->by_plain_name);
    cz_names_clear(&base->plain_names);
    cJSON_Delete(base->config);
}

cz_status cz_base_attach(cz_base *base, cz_view *view, cz_error *err)
{
    base->is_attached = true;
    return cz_view_attach(view, base->table, true, err);
}

/* Old BERT files have the second of each, which transformers renames as it loads them. */
static const char *const norm_names[][2] = {{"LayerNorm.weight", "LayerNorm.gamma"},
                                            {"LayerNorm.bias", "LayerNorm.beta"}};

static cz_name rename_norm(const char *name, bool to_old)
{
    for (size_t i = 0; i < CZ_LENGTH(norm_names); i++) {
        const char *from = norm_names[i][!to_old];
        if (cz_name_ends(name, from))
            return cz_name_of("%.*s%s", (int)(strlen(name) - strlen(from)), name,
                              norm_names[i][to_old]);
    }
    return cz_name_of("%s", name);
}

/* A head lies outside the prefix of the model that it sits on. */
static cz_name own_name(const cz_base *base, const char *name)
{
    return cz_name_of("%s%s", base->base_prefix.text, cz_name_strip(name, base->model_prefix.text));
}

static const cz_entry *find_exactly(const cz_base *base, const char *name)
{
    const cz_name own = own_name(base, name);
    const cz_entry *entry = cz_table_find(base->table, own.text, CZ_ROLE_WEIGHT);
    return entry ? entry
                 : cz_table_find(base->table, rename_norm(own.text, true).text, CZ_ROLE_WEIGHT);
}

/* The prefix may be that of only a part of the model, such as its vision tower. */
static const cz_entry *find_renamed(const cz_base *base, const char *name)
{
    size_t index = AMBIGUOUS;
    if (!cz_name_map_get(&base->by_plain_name, cz_name_plain(own_name(base, name).text).text,
                         &index))
        cz_name_map_get(&base->by_plain_name, cz_name_plain(name).text, &index);
    return index == AMBIGUOUS ? NULL : cz_table_entry(base->table, index);
}

const cz_entry *cz_base_find(const cz_base *base, const char *name)
{
    const cz_entry *entry = find_exactly(base, name);
    return entry ? entry : find_renamed(base, name);
}

/* How many names match if one side drops each prefix. */
typedef struct ballot {
    cz_names prefixes;
    cz_name_map numbers;
    size_t *votes; /* By number. */
    size_t capacity;
} ballot;

static void clear_ballot(ballot *b)
{
    cz_name_map_clear(&b->numbers);
    cz_names_clear(&b->prefixes);
    free(b->votes);
}

static cz_status vote(ballot *b, const char *prefix, cz_error *err)
{
    size_t number = b->prefixes.count;
    CZ_TRY(CZ_RESERVE(b->votes, b->capacity, number + 1, err));
    if (!cz_name_map_get(&b->numbers, prefix, &number)) {
        b->votes[number] = 0;
        CZ_TRY(cz_names_add(&b->prefixes, prefix, err));
        CZ_TRY(cz_name_map_put(&b->numbers, b->prefixes.names[number], number, err));
    }
    b->votes[number]++;
    return CZ_OK;
}

/* Votes for each prefix without which the name is one of the other side's: a table's or a map's. */
static cz_status vote_by_name(ballot *b, const char *name, const cz_table *table,
                              const cz_name_map *map, cz_error *err)
{
    const char *dot = strchr(name, '.');
    for (size_t depth = 0; dot && depth < MAX_PREFIX_DEPTH; depth++, dot = strchr(dot + 1, '.')) {
        if (table ? cz_table_find(table, dot + 1, CZ_ROLE_WEIGHT) != NULL
                  : cz_name_map_get(map, dot + 1, NULL))
            CZ_TRY(vote(b, cz_name_of("%.*s", (int)(dot + 1 - name), name).text, err));
    }
    return CZ_OK;
}

static cz_status vote_by_base(ballot *b, const cz_base *base, const cz_name_map *model,
                              cz_error *err)
{
    for (size_t i = 0; i < cz_table_n_entries(base->table); i++) {
        const cz_entry *entry = cz_table_entry(base->table, i);
        if (entry->role == CZ_ROLE_WEIGHT)
            CZ_TRY(vote_by_name(b, entry->name, NULL, model, err));
    }
    return CZ_OK;
}

/* The best way of matching so far. */
typedef struct prefix_choice {
    size_t n_votes;
    cz_name *side;
    const char *prefix; /* NULL: the names match as they are. */
    const char *rival;  /* A prefix that does as well. */
} prefix_choice;

static void count_votes(const ballot *b, cz_name *side, prefix_choice *best)
{
    for (size_t i = 0; i < b->prefixes.count; i++) {
        if (b->votes[i] > best->n_votes)
            *best = (prefix_choice){b->votes[i], side, b->prefixes.names[i], NULL};
        else if (b->votes[i] == best->n_votes && best->prefix)
            best->rival = b->prefixes.names[i];
    }
}

static cz_status settle(cz_base *base, const prefix_choice *best, const char *example,
                        cz_error *err)
{
    const char *path = cz_table_name(base->table);
    const cz_entry *first = cz_table_entry(base->table, 0);
    if (best->n_votes == 0 && !base->is_renamed)
        return cz_fail(
            err, CZ_ERR_FORMAT,
            "%s has no tensor in common with the checkpoint: its names are like \"%s\" "
            "and the checkpoint's like \"%s\"; give as --base the model that was trained",
            path, first ? first->name : "", example);
    if (best->rival)
        return cz_fail(
            err, CZ_ERR_FORMAT,
            "%s matches the checkpoint as well under \"%s\" as under \"%s\"; give a base "
            "with the checkpoint's own names, or choose with --strip_prefix",
            path, best->prefix, best->rival);
    if (best->prefix)
        *best->side = cz_name_of("%s", best->prefix);
    return CZ_OK;
}

static bool has_renamed(const cz_base *base, const char *const *names, size_t n_names)
{
    for (size_t i = 0; i < n_names; i++) {
        if (!find_exactly(base, names[i]) && find_renamed(base, names[i]))
            return true;
    }
    return false;
}

cz_status cz_base_align(cz_base *base, const char *const *names, size_t n_names, cz_error *err)
{
    ballot model_side = {0};
    ballot base_side = {0};
    cz_name_map model = {0};
    cz_name_map unwrapped = {0};
    cz_name wrapper = {""};
    prefix_choice best = {0};
    cz_status status;

    for (size_t i = 0; i < n_names; i++) {
        CZ_TRY_CLEANUP(cz_name_check(names[i], "the checkpoint", err));
        CZ_TRY_CLEANUP(cz_name_map_put(&model, names[i], i, err));
        const char *inner = cz_name_strip_sentence(names[i]);
        if (inner != names[i]) {
            wrapper = cz_name_of("%.*s", (int)(inner - names[i]), names[i]);
            CZ_TRY_CLEANUP(cz_name_map_put(&unwrapped, inner, i, err));
        }
        CZ_TRY_CLEANUP(vote_by_name(&model_side, names[i], base->table, NULL, err));
        best.n_votes += cz_table_find(base->table, names[i], CZ_ROLE_WEIGHT) != NULL;
    }
    CZ_TRY_CLEANUP(vote_by_base(&base_side, base, &model, err));
    count_votes(&model_side, &base->model_prefix, &best);
    /* A SentenceTransformer may be made from a model with a head. Then both have a prefix. */
    if (best.n_votes == 0 && base_side.prefixes.count == 0) {
        base->model_prefix = wrapper;
        CZ_TRY_CLEANUP(vote_by_base(&base_side, base, &unwrapped, err));
    }
    count_votes(&base_side, &base->base_prefix, &best);
    base->is_renamed = has_renamed(base, names, n_names);
    CZ_TRY_CLEANUP(settle(base, &best, n_names > 0 ? names[0] : "", err));
    /* Again, now that the prefixes are known. */
    base->is_renamed = has_renamed(base, names, n_names);

cleanup:
    cz_name_map_clear(&unwrapped);
    cz_name_map_clear(&model);
    clear_ballot(&base_side);
    clear_ballot(&model_side);
    return status;
}

cz_name cz_base_model_name(const cz_base *base, const cz_entry *entry)
{
    if (!cz_starts_with(entry->name, base->base_prefix.text))
        return (cz_name){""};
    /* transformers moves the parts of a model of text and images one by one. */
    if (strcmp(base->model_prefix.text, "model.") == 0 &&
        (base->is_renamed || cz_starts_with(entry->name, "language_model.")))
        return cz_name_of("%s", entry->name);
    const cz_name rest = rename_norm(entry->name + strlen(base->base_prefix.text), false);
    return cz_name_of("%s%s", base->model_prefix.text, rest.text);
}

const cz_entry *cz_base_untie(const cz_base *base, const cz_entry *entry)
{
    const cz_entry *tied = base->tied[cz_name_tie(entry->name)];
    return tied ? tied : cz_table_untie(base->table, entry);
}

cz_status cz_base_check_shape(const cz_base *base, const cz_entry *entry, const char *name,
                              const cz_shape *shape, bool may_resize, cz_error *err)
{
    cz_shape expected = entry->shape;
    if (may_resize && (cz_name_tie(name) != CZ_TIE_NONE || cz_name_is_head(name)))
        expected.dims[0] = shape->dims[0];
    if (cz_shape_equal(&expected, shape))
        return CZ_OK;
    return cz_fail(err, CZ_ERR_FORMAT,
                   "\"%s\" is %s in the checkpoint, but %s in %s; give as --base the model that "
                   "was trained",
                   name, cz_shape_text(shape).text, cz_shape_text(&entry->shape).text,
                   cz_table_name(base->table));
}
