#include "train/model/weights.h"

#include <string.h>

#include "ckpt/hf/lora/adapter.h"
#include "ckpt/table/view.h"
#include "core/dtype.h"
#include "core/memory.h"
#include "core/name_map.h"
#include "core/numbers.h"
#include "core/text.h"
#include "train/model/families/list.h"

#define COMPARED_NUMEL ((size_t)1 << 18)

static const char from_seed[] = "the seed";

typedef enum file_kind {
    MODEL_FILE,
    CHECKPOINT,
    ADAPTER_FILE,
} file_kind;

/* A file's tensors, by the names that they have in the model. */
typedef struct file_index {
    cz_table *file;
    file_kind kind;
    cz_name_map by_name; /* From a name's bare form to its entry's number. */
    char **bare_names;   /* By entry. NULL for one that is no weight. */
    bool *used;          /* By entry. */
} file_index;

typedef enum section {
    BODY,
    HEAD,
} section;

/* A file may hold tensors that the model lacks, so the modules of every family count. */
static bool starts_with_module(const char *name, section where)
{
    for (const cz_family *const *family = cz_families; *family; family++) {
        const char *const *prefix =
            where == BODY ? (*family)->body_prefixes : (*family)->head_prefixes;
        for (; *prefix; prefix++) {
            if (cz_starts_with(name, *prefix))
                return true;
        }
    }
    return false;
}

/* Where the first module of the body, or of a head, comes in the name. NULL if none does. */
static const char *find_module(const char *name, section where)
{
    for (const char *rest = name; *rest; rest++) {
        if ((rest == name || rest[-1] == '.') && starts_with_module(rest, where))
            return rest;
    }
    return NULL;
}

static void remove_module(char *name, const char *module)
{
    char *found = strstr(name, module);
    const size_t length = strlen(module) - 1; /* One of its two dots stays. */
    if (found)
        memmove(found, found + length, strlen(found + length) + 1);
}

/* A name without the modules that wrap the model or PEFT adds, and in today's spelling:
 * "module.transformer.h.0.ln_1.bias" and "h.0.ln_1.bias" are the same tensor. */
static cz_status make_bare_name(const char *name, char **out, cz_error *err)
{
    char *plain = NULL;
    CZ_TRY(cz_format(&plain, err, "%s", name));
    remove_module(plain, ".base_layer.");
    remove_module(plain, ".modules_to_save.default.");
    remove_module(plain, ".default."); /* An adapter's file has its factors without that. */
    const char *start = find_module(plain, BODY);
    if (!start)
        start = find_module(plain, HEAD);
    if (!start)
        start = plain;
    size_t length = strlen(start);
    const char *ending = "";
    if (cz_ends_with(start, "LayerNorm.gamma")) {
        length -= strlen("gamma");
        ending = "weight";
    } else if (cz_ends_with(start, "LayerNorm.beta")) {
        length -= strlen("beta");
        ending = "bias";
    }
    const cz_status status = cz_format(out, err, "%.*s%s", (int)length, start, ending);
    free(plain);
    return status;
}

/* Older versions of transformers saved buffers, and PEFT keeps a head beside its trained copy. */
static bool is_weight(const cz_entry *entry)
{
    static const char *const buffers[] = {
        ".attn.bias", ".attn.masked_bias", ".position_ids", ".token_type_ids", ".inv_freq",
    };
    for (size_t i = 0; i < CZ_LENGTH(buffers); i++) {
        if (cz_ends_with(entry->name, buffers[i]))
            return false;
    }
    return entry->role == CZ_ROLE_WEIGHT && !strstr(entry->name, ".original_module.");
}

static cz_status index_file(file_index *index, cz_error *err)
{
    const size_t n_entries = cz_table_n_entries(index->file);
    CZ_TRY(CZ_NEW(index->used, n_entries, err));
    CZ_TRY(CZ_NEW(index->bare_names, n_entries, err));
    for (size_t i = 0; i < n_entries; i++) {
        const cz_entry *entry = cz_table_entry(index->file, i);
        size_t other;
        if (!is_weight(entry))
            continue;
        CZ_TRY(make_bare_name(entry->name, &index->bare_names[i], err));
        if (cz_name_map_get(&index->by_name, index->bare_names[i], &other))
            return cz_fail(err, CZ_ERR_FORMAT,
                           "%s and %s could be the same tensor; save one model a file",
                           cz_table_entry(index->file, other)->name, entry->name);
        CZ_TRY(cz_name_map_put(&index->by_name, index->bare_names[i], i, err));
    }
    return CZ_OK;
}

static void clear_index(file_index *index)
{
    cz_name_map_clear(&index->by_name);
    for (size_t i = 0; index->bare_names && i < cz_table_n_entries(index->file); i++)
        free(index->bare_names[i]);
    free(index->bare_names);
    free(index->used);
}

/* Leaves the number of the tensor's entry called `name` in `*out`, or SIZE_MAX if there is none. */
static cz_status claim(file_index *index, const cz_model_tensor *tensor, const char *name,
                       size_t *out, cz_error *err)
{
    char *bare = NULL;
    size_t found = SIZE_MAX;
    *out = SIZE_MAX;
    if (!name)
        return CZ_OK;
    CZ_TRY(make_bare_name(name, &bare, err));
    const bool exists = cz_name_map_get(&index->by_name, bare, &found);
    free(bare);
    if (!exists)
        return CZ_OK;

    const cz_entry *entry = cz_table_entry(index->file, found);
    const bool fits = cz_shape_equal(&entry->shape, &tensor->shape);
    index->used[found] = true;
    if (!fits && tensor->novelty == CZ_NEW_IF_MISFIT && index->kind != CHECKPOINT)
        return CZ_OK;
    if (!fits)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s has the shape %s, but config.json makes it %s; "
                       "use the config.json that belongs to these weights",
                       entry->name, cz_shape_text(&entry->shape).text,
                       cz_shape_text(&tensor->shape).text);
    if (!cz_dtype_is_float(entry->dtype))
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "%s is stored as %s; use a model with floating-point weights", entry->name,
                       cz_dtype_name(entry->dtype));
    *out = found;
    return CZ_OK;
}

/* A file may hold a tied tensor twice. If the copies differ, using one would change the model. */
static cz_status check_copies(cz_table *file, const cz_entry *a, const cz_entry *b, cz_error *err)
{
    const size_t numel = cz_shape_numel(&a->shape);
    float *values = NULL;
    cz_status status = CZ_OK;
    CZ_TRY(CZ_NEW(values, 2 * COMPARED_NUMEL, err));

    for (size_t begin = 0; begin < numel && status == CZ_OK; begin += COMPARED_NUMEL) {
        const size_t count = cz_min(COMPARED_NUMEL, numel - begin);
        CZ_TRY_CLEANUP(cz_table_read(file, a, begin, count, CZ_FP32, values, err));
        CZ_TRY_CLEANUP(cz_table_read(file, b, begin, count, CZ_FP32, values + count, err));
        if (memcmp(values, values + count, count * sizeof *values) != 0)
            status = cz_fail(err, CZ_ERR_FORMAT,
                             "%s and %s differ, but config.json ties them; "
                             "set \"tie_word_embeddings\": false there",
                             a->name, b->name);
    }
cleanup:
    free(values);
    return status;
}

static cz_status show_tensor(cz_view *view, const cz_table *file, const cz_entry *entry,
                             const cz_model_tensor *tensor, const char *origin, cz_error *err)
{
    for (cz_role role = 0; role < CZ_N_ROLES; role++) {
        const cz_entry *of_role = cz_table_find(file, entry->name, role);
        if (of_role)
            CZ_TRY(cz_view_show(view, of_role, tensor->name, origin, err));
    }
    return tensor->tied_name ? cz_view_show(view, entry, tensor->tied_name, NULL, err) : CZ_OK;
}

/* Does nothing if the file lacks the tensor, and `twin` too, which may be NULL. */
static cz_status adapt_tensor(file_index *index, const cz_model_tensor *tensor, const char *twin,
                              cz_view *view, cz_error *err)
{
    cz_table *file = index->file;
    size_t first;
    size_t second;
    CZ_TRY(claim(index, tensor, tensor->name, &first, err));
    if (first == SIZE_MAX)
        CZ_TRY(claim(index, tensor, twin, &first, err));
    CZ_TRY(claim(index, tensor, tensor->tied_name, &second, err));
    if (first == SIZE_MAX && second == SIZE_MAX)
        return CZ_OK;
    const cz_entry *entry =
        cz_table_untie(file, cz_table_entry(file, first != SIZE_MAX ? first : second));
    const cz_entry *copy =
        second != SIZE_MAX ? cz_table_untie(file, cz_table_entry(file, second)) : entry;
    if (copy != entry)
        CZ_TRY(check_copies(file, entry, copy, err));
    return show_tensor(view, file, entry, tensor, NULL, err);
}

/* What has been trained and has no place in the model would be lost. */
static cz_status check_unused(const file_index *index, cz_error *err)
{
    cz_listing lost = {0};
    for (size_t i = 0; i < cz_table_n_entries(index->file); i++) {
        const cz_entry *entry = cz_table_entry(index->file, i);
        const char *bare = index->bare_names[i];
        if (!bare || index->used[i])
            continue;
        const bool has_trained = index->kind == CHECKPOINT && entry->kind == CZ_KIND_TRAINABLE &&
                                 starts_with_module(bare, BODY);
        const bool was_saved = index->kind == ADAPTER_FILE && !cz_adapter_always_saves(bare);
        if (has_trained || was_saved || strstr(bare, ".lora_"))
            cz_listing_add(&lost, entry->name);
    }
    if (lost.count == 0)
        return CZ_OK;
    return cz_fail(
        err, CZ_ERR_FORMAT,
        "the model has no place for %s, whose training would be lost; use the "
        "config.json and the --lora flags of these weights, or merge their adapter first",
        cz_listing_text(&lost).text);
}

static void report_unused(const file_index *index, const cz_log *log)
{
    cz_listing heads = {0};
    cz_listing others = {0};
    for (size_t i = 0; i < cz_table_n_entries(index->file); i++) {
        const char *bare = index->bare_names[i];
        if (bare && !index->used[i])
            cz_listing_add(starts_with_module(bare, HEAD) ? &heads : &others,
                           cz_table_entry(index->file, i)->name);
    }
    if (heads.count > 0)
        cz_log_message(log, CZ_LOG_INFO, "leaving out the head for another task: %s",
                       cz_listing_text(&heads).text);
    if (others.count > 0)
        cz_log_message(log, CZ_LOG_WARNING,
                       "%s: ignoring %s, which the model in config.json does not have",
                       cz_table_name(index->file), cz_listing_text(&others).text);
}

/* The model's tensors, as far as they have been found. */
typedef struct adapted {
    const cz_model_tensors *tensors;
    cz_view *view;
    cz_table *table;
} adapted;

static bool is_found(const adapted *a, const cz_model_tensor *tensor)
{
    return cz_table_find(a->table, tensor->name, CZ_ROLE_WEIGHT) != NULL;
}

static size_t count_missing(const adapted *a, const char **first)
{
    size_t count = 0;
    for (size_t i = 0; i < a->tensors->count; i++) {
        if (!is_found(a, &a->tensors->items[i]) && count++ == 0)
            *first = a->tensors->items[i].name;
    }
    return count;
}

/* The name of the tensor that this one was parted from, or NULL. */
static const char *find_twin(const cz_model_tensors *tensors, const cz_model_tensor *tensor)
{
    for (size_t i = 0; tensor->is_parted && i < tensors->count; i++) {
        if (tensors->items[i].is_parted && &tensors->items[i] != tensor)
            return tensors->items[i].name;
    }
    return NULL;
}

static bool is_of_adapter(const cz_model_tensor *tensor)
{
    cz_name saved;
    return cz_adapter_classify(tensor->name, &saved) != CZ_PART_OF_MODEL;
}

/* Takes over the file, and from it what is still missing. An adapter's file may not change the
 * base, since the adapter that the run writes would lack that change. */
static cz_status take_from(adapted *a, cz_table *file, file_kind kind, const cz_log *log,
                           cz_error *err)
{
    CZ_TRY(cz_view_attach(a->view, file, true, err));
    file_index index = {.file = file, .kind = kind};
    cz_status status = index_file(&index, err);
    for (size_t i = 0; i < a->tensors->count && status == CZ_OK; i++) {
        const cz_model_tensor *tensor = &a->tensors->items[i];
        const char *twin = kind == MODEL_FILE ? find_twin(a->tensors, tensor) : NULL;
        if (!is_found(a, tensor) && (kind != ADAPTER_FILE || is_of_adapter(tensor)))
            status = adapt_tensor(&index, tensor, twin, a->view, err);
    }
    if (status == CZ_OK)
        status = check_unused(&index, err);
    if (status == CZ_OK)
        report_unused(&index, log);
    clear_index(&index);
    cz_error_prefix(status, err, "%s", cz_table_name(file));
    return status;
}

static cz_status check_missing(const adapted *a, const cz_table *file, bool is_checkpoint,
                               cz_error *err)
{
    for (size_t i = 0; i < a->tensors->count; i++) {
        const cz_model_tensor *tensor = &a->tensors->items[i];
        if (is_found(a, tensor))
            continue;
        if (tensor->novelty == CZ_NEW_BUT_FOR_LORA)
            return cz_fail(err, CZ_ERR_CONFIG,
                           "%s lacks %s, which this task needs, and an adapter would be saved "
                           "without it; drop --lora_r, or first train the model for this task "
                           "without LoRA, and use that run's output as the base",
                           cz_table_name(file), cz_adapter_unwrap(tensor->name).text);
        if (tensor->novelty == CZ_NEW_NEVER || (is_checkpoint && !tensor->frozen))
            return cz_fail(err, CZ_ERR_FORMAT,
                           "%s: %s is missing; use the config.json that belongs to these weights, "
                           "or a file with the whole model",
                           cz_table_name(file), tensor->name);
    }
    return CZ_OK;
}

static cz_status draw_missing(adapted *a, uint64_t seed, const cz_log *log, cz_error *err)
{
    cz_listing announced = {0};
    cz_table *drawn = NULL;
    CZ_TRY(cz_model_random_weights(a->tensors, seed, &drawn, err));
    CZ_TRY(cz_view_attach(a->view, drawn, true, err));
    for (size_t i = 0; i < a->tensors->count; i++) {
        const cz_model_tensor *tensor = &a->tensors->items[i];
        if (is_found(a, tensor))
            continue;
        CZ_TRY(show_tensor(a->view, drawn, cz_table_find(drawn, tensor->name, CZ_ROLE_WEIGHT),
                           tensor, from_seed, err));
        if (tensor->novelty != CZ_NEW_ADAPTER)
            cz_listing_add(&announced, cz_adapter_unwrap(tensor->name).text);
    }
    if (announced.count > 0)
        cz_log_message(log, CZ_LOG_WARNING,
                       "new, from the seed, as the model's file has none of this shape: %s",
                       cz_listing_text(&announced).text);
    return CZ_OK;
}

static cz_status adapt(adapted *a, cz_table *file, const cz_spare_weights *spare, uint64_t seed,
                       const cz_log *log, cz_error *err)
{
    const char *first = NULL;
    CZ_TRY(take_from(a, file, spare ? CHECKPOINT : MODEL_FILE, log, err));
    const size_t n_missing = count_missing(a, &first);
    if (n_missing > 0 && n_missing < a->tensors->count && spare && spare->open) {
        cz_table *rest = NULL;
        CZ_TRY(spare->open(spare->context, &rest, err));
        CZ_TRY(take_from(a, rest, MODEL_FILE, NULL, err));
        cz_log_message(log, CZ_LOG_WARNING,
                       "%s lacks %zu of the model's tensors, such as %s; taking those from %s",
                       cz_table_name(file), n_missing, first, cz_table_name(rest));
    }
    CZ_TRY(check_missing(a, file, spare != NULL, err));
    return count_missing(a, &first) > 0 ? draw_missing(a, seed, log, err) : CZ_OK;
}

/* Takes over the adapter's file. */
static cz_status take_adapter(adapted *a, cz_table *adapter, const cz_log *log, cz_error *err)
{
    CZ_TRY(take_from(a, adapter, ADAPTER_FILE, log, err));
    for (size_t i = 0; i < a->tensors->count; i++) {
        const cz_model_tensor *tensor = &a->tensors->items[i];
        if (tensor->novelty == CZ_NEW_ADAPTER && !is_found(a, tensor))
            return cz_fail(err, CZ_ERR_FORMAT,
                           "%s lacks %s; drop --lora_target_modules, or give a whole adapter",
                           cz_table_name(adapter), cz_adapter_unwrap(tensor->name).text);
    }
    return CZ_OK;
}

static cz_status make_view(const cz_model_tensors *tensors, cz_table *file, cz_table *adapter,
                           const cz_spare_weights *spare, uint64_t seed, const cz_log *log,
                           cz_table **out, cz_error *err)
{
    adapted a = {.tensors = tensors};
    cz_status status = cz_view_create(cz_table_name(file), &a.view, &a.table, err);
    if (status == CZ_OK && adapter)
        status = take_adapter(&a, adapter, log, err);
    else
        cz_table_close(adapter);
    if (status == CZ_OK)
        status = adapt(&a, file, spare, seed, log, err);
    else
        cz_table_close(file);
    if (status != CZ_OK)
        cz_table_close(a.table);
    *out = status == CZ_OK ? a.table : NULL;
    return status;
}

cz_status cz_model_adapt_weights(const cz_model_tensors *tensors, cz_table *file,
                                 const cz_spare_weights *spare, uint64_t seed, const cz_log *log,
                                 cz_table **out, cz_error *err)
{
    return make_view(tensors, file, NULL, spare, seed, log, out, err);
}

cz_status cz_model_join_weights(const cz_model_tensors *tensors, cz_table *file, cz_table *adapter,
                                uint64_t seed, const cz_log *log, cz_table **out, cz_error *err)
{
    return make_view(tensors, file, adapter, NULL, seed, log, out, err);
}

bool cz_model_is_from_seed(const cz_table *adapted_weights, const cz_model_tensor *tensor)
{
    return cz_table_find(adapted_weights, tensor->name, CZ_ROLE_WEIGHT)->origin == from_seed;
}
