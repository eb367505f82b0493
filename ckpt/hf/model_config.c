#include "ckpt/hf/model_config.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/files.h"
#include "core/folders.h"

#define SPACE " \t\r\n"
#define TEXT_CONFIG "text_config"

cz_status cz_model_json_load(const cz_fs *fs, const char *dir, const char *name, cJSON **out,
                             cz_error *err)
{
    *out = NULL;
    if (!cz_holds_file(fs, dir, name))
        return CZ_OK;
    char *path = NULL;
    CZ_TRY(cz_join(dir, name, &path, err));
    const cz_status status = cz_json_load_masked(fs, path, CZ_MAX_CONFIG_NBYTES, out, err);
    free(path);
    return status;
}

size_t cz_config_vocab_size(const cJSON *config)
{
    size_t size = 0;
    if (!cz_json_size(cz_json_get(config, "vocab_size"), &size))
        cz_json_size(cz_json_get(cz_json_get(config, TEXT_CONFIG), "vocab_size"), &size);
    return size;
}

const char *cz_model_config_dtype_name(cz_dtype dtype)
{
    static const char *const names[] = {[CZ_FP32] = "float32",
                                        [CZ_BF16] = "bfloat16",
                                        [CZ_FP16] = "float16",
                                        [CZ_FP64] = "float64"};
    return names[dtype];
}

/* Moves `*cursor` past the value that starts there, in a text that is known to be JSON. */
static cz_status skip_value(const char **cursor, const char *end, cz_error *err)
{
    cJSON *value = cJSON_ParseWithLengthOpts(*cursor, (size_t)(end - *cursor), cursor, false);
    if (!value)
        return cz_fail(err, CZ_ERR_MEMORY, "out of memory while reading JSON; free some memory");
    cJSON_Delete(value);
    return CZ_OK;
}

static bool is_among(const char *key, const cz_config_member *members, size_t n_members)
{
    for (size_t i = 0; i < n_members; i++) {
        if (strcmp(key, members[i].key) == 0)
            return true;
    }
    return false;
}

/* A config's text, and the same as it was parsed, with every value in its place. */
typedef struct parsed {
    const char *text;
    char *masked;
    const char *end; /* Of `masked`. */
    cJSON *root;
} parsed;

/* `out` is zeroed. Clear it also after a failure. */
static cz_status parse(const char *text, const char *path, parsed *out, cz_error *err)
{
    out->text = text;
    CZ_TRY(cz_format(&out->masked, err, "%s", text));
    cz_json_mask_non_finite(out->masked);
    out->end = out->masked + strlen(out->masked);
    CZ_TRY(cz_json_parse(out->masked, strlen(out->masked), path, 1, &out->root, err));
    if (cJSON_IsObject(out->root))
        return CZ_OK;
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s is not a JSON object; use the file that came with the model", path);
}

static void clear_parsed(parsed *p)
{
    free(p->masked);
    cJSON_Delete(p->root);
}

/* Where a member lies in the text. */
typedef struct member_place {
    size_t key;
    size_t value;
    size_t end;
} member_place;

/* Moves on to the next member. Start with zeros. */
static cz_status advance(const parsed *p, member_place *at, cz_error *err)
{
    at->key = at->end + strspn(p->masked + at->end, SPACE "{,");
    const char *cursor = p->masked + at->key;
    CZ_TRY(skip_value(&cursor, p->end, err));
    cursor += strspn(cursor, SPACE ":");
    at->value = (size_t)(cursor - p->masked);
    CZ_TRY(skip_value(&cursor, p->end, err));
    at->end = (size_t)(cursor - p->masked);
    return CZ_OK;
}

static cz_status rewrite(const parsed *p, const cz_config_member *members, size_t n_members,
                         cz_string *out, cz_error *err)
{
    member_place at = {0};
    const char *joint = "";
    CZ_TRY(cz_string_format(out, err, "{"));
    for (const cJSON *member = p->root->child; member; member = member->next) {
        CZ_TRY(advance(p, &at, err));
        if (is_among(member->string, members, n_members))
            continue;
        CZ_TRY(cz_string_format(out, err, "%s\n  %.*s", joint, (int)(at.end - at.key),
                                p->text + at.key));
        joint = ",";
    }
    for (const cz_config_member *member = members; member < members + n_members; member++) {
        if (!member->json)
            continue;
        CZ_TRY(cz_string_format(out, err, "%s\n  \"%s\": %s", joint, member->key, member->json));
        joint = ",";
    }
    return cz_string_format(out, err, "\n}\n");
}

cz_status cz_config_set_members(const char *text, const char *path, const cz_config_member *members,
                                size_t n_members, cz_string *out, cz_error *err)
{
    parsed p = {0};
    cz_status status = parse(text, path, &p, err);
    if (status == CZ_OK)
        status = rewrite(&p, members, n_members, out, err);
    clear_parsed(&p);
    return status;
}

/* Appends the text of `object`, which is a member of the root, with these members. */
static cz_status rewrite_inner(const parsed *p, const cJSON *object,
                               const cz_config_member *members, size_t n_members, cz_string *out,
                               cz_error *err)
{
    member_place at = {0};
    for (const cJSON *member = p->root->child; member != object->next; member = member->next)
        CZ_TRY(advance(p, &at, err));
    char *text = NULL;
    CZ_TRY(cz_format(&text, err, "%.*s", (int)(at.end - at.value), p->text + at.value));
    const cz_status status =
        cz_config_set_members(text, object->string, members, n_members, out, err);
    free(text);
    return status;
}

cz_status cz_model_config_edit(const char *text, const char *path, const cz_config_changes *changes,
                               cz_string *out, cz_error *err)
{
    cz_label vocab_size;
    cz_label dtype;
    snprintf(vocab_size.text, sizeof vocab_size.text, "%zu", changes->vocab_size);
    snprintf(dtype.text, sizeof dtype.text, "\"%s\"", cz_model_config_dtype_name(changes->dtype));
    cz_config_member members[6];
    size_t count = 0;
    if (changes->unties_embeddings)
        members[count++] = (cz_config_member){"tie_word_embeddings", "false"};
    if (changes->vocab_size > 0)
        members[count++] = (cz_config_member){"vocab_size", vocab_size.text};
    parsed p = {0};
    cz_string inner = {0};
    cz_status status;

    CZ_TRY_CLEANUP(parse(text, path, &p, err));
    const cJSON *text_config = cz_json_get(p.root, TEXT_CONFIG);
    if (count > 0 && text_config && cJSON_IsObject(text_config)) {
        CZ_TRY_CLEANUP(rewrite_inner(&p, text_config, members, count, &inner, err));
        members[count++] = (cz_config_member){TEXT_CONFIG, inner.data};
    }
    members[count++] = (cz_config_member){CZ_WEIGHTS_KEY, NULL};
    members[count++] = (cz_config_member){"dtype", dtype.text};
    members[count++] = (cz_config_member){"torch_dtype", dtype.text};
    status = rewrite(&p, members, count, out, err);

cleanup:
    free(inner.data);
    clear_parsed(&p);
    return status;
}

cz_status cz_model_config_write(const cz_fs *fs, const char *text, const char *path, cz_dtype dtype,
                                cz_error *err)
{
    cz_string copy = {0};
    const cz_config_changes changes = {.dtype = dtype};
    cz_status status = cz_model_config_edit(text, "the model's config", &changes, &copy, err);
    if (status == CZ_OK)
        status = cz_write_bytes(fs, path, copy.data, copy.length, err);
    free(copy.data);
    return status;
}
