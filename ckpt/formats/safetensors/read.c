#include <ctype.h>
#include <string.h>

#include "ckpt/formats/safetensors/safetensors.h"
#include "ckpt/table/table.h"
#include "core/dtype.h"
#include "core/files.h"
#include "core/json.h"
#include "core/memory.h"
#include "core/numbers.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files hold little-endian elements");

#define DAMAGED "; download or export it again"

#define CHUNK_NBYTES (64 * CZ_KIB)
#define MAX_MEMBER_VALUES 100000 /* In one tensor's entry, or in the metadata. */

typedef struct safetensors_reader {
    cz_file *file;
    cz_table *table;
    size_t data_offset;
    size_t *in_file_order; /* Indices of entries. */
    size_t n_entries;
} safetensors_reader;

static const char *const dtype_names[] = {
    [CZ_FP32] = "F32",  [CZ_BF16] = "BF16", [CZ_FP16] = "F16",  [CZ_FP64] = "F64",
    [CZ_INT64] = "I64", [CZ_INT32] = "I32", [CZ_INT16] = "I16", [CZ_INT8] = "I8",
    [CZ_UINT8] = "U8",  [CZ_BOOL] = "BOOL",
};

const char *cz_safetensors_dtype_name(cz_dtype dtype)
{
    return dtype_names[dtype];
}

/* An entry's key is the file offset of its data. */
static cz_status read_elements(void *context, const cz_entry *entry, size_t begin, size_t numel,
                               void *dst, cz_error *err)
{
    const safetensors_reader *r = context;
    const size_t width = cz_dtype_nbytes(entry->dtype);
    return cz_file_read(r->file, entry->key + begin * width, dst, numel * width, err);
}

static void close_reader(void *context)
{
    safetensors_reader *r = context;
    free(r->in_file_order);
    cz_file_close(r->file);
    free(r);
}

static cz_status walk(void *context, cz_role role, const cz_visitor *visitor, cz_error *err)
{
    const safetensors_reader *r = context;
    for (size_t i = 0; i < r->n_entries; i++) {
        const cz_entry *entry = cz_table_entry(r->table, r->in_file_order[i]);
        const size_t numel = cz_shape_numel(&entry->shape);
        if (entry->role == role && numel > 0)
            CZ_TRY(visitor->visit(visitor->state, entry, 0, numel, err));
    }
    return CZ_OK;
}

/* The format has no checksums, and opening the file has checked all else. */
static cz_status verify(void *context, cz_audit *audit, cz_error *err)
{
    (void)err;
    if (cz_audit_takes(audit)) {
        audit->n_unchecked++;
        audit->nbytes += cz_file_nbytes(((const safetensors_reader *)context)->file);
    }
    return CZ_OK;
}

static void park(void *context)
{
    cz_file_park(((const safetensors_reader *)context)->file);
}

static bool allows_threads(void *context, const cz_entry *entry)
{
    (void)entry;
    return cz_file_allows_threads(((const safetensors_reader *)context)->file);
}

static const cz_table_hooks hooks = {
    .walk = walk,
    .verify = verify,
    .park = park,
    .allows_threads = allows_threads,
};

/* Explains a file whose first 8 bytes are no header length. */
static cz_status refuse_other_file(const char *path, const char start[8], cz_error *err)
{
    if (memcmp(start, "version ", 8) == 0)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s is a Git LFS pointer, not the weights; run `git lfs pull`", path);
    return cz_fail(err, CZ_ERR_FORMAT, "%s is not a safetensors file, or is cut short" DAMAGED,
                   path);
}

static cz_status find_data(safetensors_reader *r, cz_error *err)
{
    char start[8];
    uint64_t nbytes = 0;
    CZ_TRY(cz_file_read(r->file, 0, start, sizeof start, err));
    memcpy(&nbytes, start, sizeof start);
    if (nbytes > CZ_SAFETENSORS_MAX_HEADER_NBYTES ||
        nbytes > cz_file_nbytes(r->file) - sizeof start)
        return refuse_other_file(cz_file_path(r->file), start, err);
    r->data_offset = sizeof start + nbytes;
    return CZ_OK;
}

static cz_status parse_dtype(const char *path, const cJSON *item, cz_dtype *out, cz_error *err)
{
    const char *name = cJSON_GetStringValue(cz_json_get(item, "dtype"));
    if (!name)
        return cz_fail(err, CZ_ERR_FORMAT, "%s: \"%s\" has no dtype" DAMAGED, path, item->string);
    for (size_t i = 0; i < CZ_LENGTH(dtype_names); i++) {
        if (strcmp(name, dtype_names[i]) == 0) {
            *out = (cz_dtype)i;
            return CZ_OK;
        }
    }
    return cz_fail(err, CZ_ERR_UNSUPPORTED,
                   "%s: \"%s\" has the type %s, which czero does not read; use the model in "
                   "fp32, bf16 or fp16",
                   path, item->string, name);
}

static size_t entry_nbytes(const cz_entry *entry)
{
    return cz_shape_numel(&entry->shape) * cz_dtype_nbytes(entry->dtype);
}

static cz_status add_entry(cz_table *table, const char *path, const cJSON *item, size_t data_offset,
                           cz_error *err)
{
    cz_entry entry = CZ_ENTRY_INIT;
    entry.name = item->string;
    CZ_TRY(parse_dtype(path, item, &entry.dtype, err));

    const cJSON *offsets = cz_json_get(item, "data_offsets");
    size_t begin = 0;
    size_t end = 0;
    if (!cz_json_shape(cz_json_get(item, "shape"), &entry.shape) ||
        !cz_json_size(cJSON_GetArrayItem(offsets, 0), &begin) ||
        !cz_json_size(cJSON_GetArrayItem(offsets, 1), &end) || end != begin + entry_nbytes(&entry))
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s: the shape and data_offsets of \"%s\" do not fit each other, or it has "
                       "more than %d dimensions" DAMAGED,
                       path, entry.name, CZ_MAX_DIMS);
    entry.key = data_offset + begin;
    return cz_table_add(table, &entry, err);
}

/* cJSON's tree of a whole header would take eight times its size. This cuts the header's object at
 * its outermost commas instead, and makes an object of each member. */
typedef struct splitter {
    cz_string member; /* With its opening brace. */
    size_t n_members;
    size_t n_values;
    size_t depth;
    bool in_string;
    bool is_escaped;
    bool has_ended;
} splitter;

static cz_status not_an_object(const safetensors_reader *r, cz_error *err)
{
    return cz_fail(err, CZ_ERR_FORMAT, "%s: the header is not a JSON object" DAMAGED,
                   cz_file_path(r->file));
}

/* Whether the character is the brace or the comma that ends a member. */
static bool ends_member(splitter *s, char c)
{
    if (s->in_string) {
        s->in_string = s->is_escaped || c != '"';
        s->is_escaped = !s->is_escaped && c == '\\';
        return false;
    }
    s->in_string = c == '"';
    s->n_values += c == ',';
    s->depth += c == '{' || c == '[';
    s->depth -= c == ']' || c == '}';
    s->has_ended = s->depth == 0;
    return s->has_ended || (s->depth == 1 && c == ',');
}

/* The member's last character is the one that ended it. */
static cz_status add_member(safetensors_reader *r, splitter *s, cz_error *err)
{
    const char *path = cz_file_path(r->file);
    if (s->n_values > MAX_MEMBER_VALUES)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s: an entry of the header has more than the limit of %s values" DAMAGED,
                       path, cz_count_text(MAX_MEMBER_VALUES).text);
    if (!s->has_ended)
        s->member.data[s->member.length - 1] = '}';
    cJSON *object = NULL;
    if (cz_json_parse(s->member.data, s->member.length, path, 1, &object, err) == CZ_ERR_MEMORY)
        return CZ_ERR_MEMORY;
    const cJSON *item = object ? object->child : NULL;
    const bool is_empty_header = object && s->has_ended && s->n_members == 0;
    cz_status status = item || is_empty_header ? CZ_OK : not_an_object(r, err);
    if (item && strcmp(item->string, "__metadata__") != 0)
        status = add_entry(r->table, path, item, r->data_offset, err);
    cJSON_Delete(object);
    s->member.length = 1;
    s->n_members++;
    s->n_values = 0;
    return status;
}

static cz_status split(safetensors_reader *r, splitter *s, const char *text, size_t nbytes,
                       cz_error *err)
{
    size_t begin = 0; /* Of what is not yet in the member. */
    for (size_t i = 0; i < nbytes; i++) {
        if (s->depth == 0 && isspace((unsigned char)text[i])) {
            begin = i + 1;
        } else if (s->depth == 0 && (s->has_ended || text[i] != '{')) {
            return not_an_object(r, err);
        } else if (ends_member(s, text[i])) {
            CZ_TRY(cz_string_append(&s->member, text + begin, i + 1 - begin, err));
            CZ_TRY(add_member(r, s, err));
            begin = i + 1;
        }
    }
    return cz_string_append(&s->member, text + begin, nbytes - begin, err);
}

static cz_status read_header(safetensors_reader *r, cz_error *err)
{
    splitter s = {0};
    char *chunk = NULL;
    cz_status status = CZ_OK;

    CZ_TRY(CZ_NEW(chunk, CHUNK_NBYTES, err));
    for (size_t offset = sizeof(uint64_t); offset < r->data_offset; offset += CHUNK_NBYTES) {
        const size_t nbytes = cz_min(CHUNK_NBYTES, r->data_offset - offset);
        CZ_TRY_CLEANUP(cz_file_read(r->file, offset, chunk, nbytes, err));
        CZ_TRY_CLEANUP(split(r, &s, chunk, nbytes, err));
    }
    if (!s.has_ended)
        status = not_an_object(r, err);

cleanup:
    free(s.member.data);
    free(chunk);
    return status;
}

static int compare_places(const void *a, const void *b, void *table)
{
    const cz_entry *left = cz_table_entry(table, *(const size_t *)a);
    const cz_entry *right = cz_table_entry(table, *(const size_t *)b);
    if (left->key != right->key)
        return left->key < right->key ? -1 : 1;
    return (entry_nbytes(left) > 0) - (entry_nbytes(right) > 0);
}

/* The tensors must fill the rest of the file exactly, with no gap and no overlap. */
static cz_status sort_entries(safetensors_reader *r, cz_error *err)
{
    const char *path = cz_file_path(r->file);
    const size_t n_entries = cz_table_n_entries(r->table);
    CZ_TRY(CZ_NEW(r->in_file_order, n_entries, err));
    for (size_t i = 0; i < n_entries; i++)
        r->in_file_order[i] = i;
    qsort_r(r->in_file_order, n_entries, sizeof *r->in_file_order, compare_places, r->table);
    r->n_entries = n_entries;

    size_t end = r->data_offset;
    for (size_t i = 0; i < n_entries; i++) {
        const cz_entry *entry = cz_table_entry(r->table, r->in_file_order[i]);
        if (entry->key != end)
            return cz_fail(
                err, CZ_ERR_FORMAT,
                "%s: the data of \"%s\" does not follow that of the tensor before" DAMAGED, path,
                entry->name);
        end += entry_nbytes(entry);
    }
    if (end != cz_file_nbytes(r->file))
        return cz_fail(err, CZ_ERR_FORMAT, "%s has %zu bytes, but its header describes %zu" DAMAGED,
                       path, cz_file_nbytes(r->file), end);
    return CZ_OK;
}

cz_status cz_safetensors_open(const cz_fs *fs, const char *path, cz_table **out, cz_error *err)
{
    *out = NULL;
    safetensors_reader *r = NULL;
    cz_table *table = NULL;
    cz_status status;

    CZ_TRY(CZ_NEW(r, 1, err));
    const cz_source source = {sizeof source, path, r, read_elements, close_reader};
    CZ_TRY(cz_table_create(&source, &table, err));
    r->table = table;
    CZ_TRY_CLEANUP(cz_file_open(fs, path, &r->file, err));
    CZ_TRY_CLEANUP(find_data(r, err));
    CZ_TRY_CLEANUP(read_header(r, err));
    CZ_TRY_CLEANUP(sort_entries(r, err));
    cz_table_set_hooks(table, &hooks);
    *out = table;
    return CZ_OK;

cleanup:
    cz_table_close(table);
    return status;
}
