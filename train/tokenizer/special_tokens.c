/* Gathers the added tokens and their roles, which up to four of a tokenizer's files declare. */
#include "train/tokenizer/components.h"

#include <string.h>

#include "core/memory.h"
#include "core/numbers.h"

/* Those of cz_token_role, and then the lists. */
static const char *const role_keys[] = {
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
    "additional_special_tokens",
    "extra_special_tokens",
};

typedef struct token_collector {
    cz_added_tokens *added;
    const cz_vocabulary *vocabulary;
    cz_token_list *special_ids;
    int32_t next_id; /* For a token that is not in the vocabulary. */
} token_collector;

/* A token as a file declares it. */
typedef struct declaration {
    const char *content; /* NULL if the declaration is malformed. */
    double id;           /* CZ_NO_TOKEN if the file gives none. */
    cz_added_options options;
} declaration;

/* Reads a token's content alone, or an object with its content and options. */
static declaration read_declaration(const cJSON *value, bool is_special)
{
    const cJSON *normalized = cz_json_get(value, "normalized");
    const cJSON *id = cz_json_get(value, "id");
    is_special = is_special || cJSON_IsTrue(cz_json_get(value, "special"));
    return (declaration){
        .content =
            cJSON_GetStringValue(cJSON_IsObject(value) ? cz_json_get(value, "content") : value),
        .id = id ? cJSON_GetNumberValue(id) : CZ_NO_TOKEN,
        .options = {.single_word = cJSON_IsTrue(cz_json_get(value, "single_word")),
                    .lstrip = cJSON_IsTrue(cz_json_get(value, "lstrip")),
                    .rstrip = cJSON_IsTrue(cz_json_get(value, "rstrip")),
                    .normalized = normalized ? cJSON_IsTrue(normalized) : !is_special},
    };
}

/* The `tokenizers` library numbers the tokens itself, so a file that says otherwise is refused. */
static cz_status add(token_collector *g, declaration token, cz_error *err)
{
    if (!token.content)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "an added token has no \"content\"; save the tokenizer again");
    if (!*token.content)
        return CZ_OK;
    const cz_added_token *known = cz_added_tokens_by_content(g->added, token.content);
    int32_t id = known ? known->id : cz_vocabulary_id(g->vocabulary, token.content);
    if (id == CZ_NO_TOKEN)
        id = g->next_id++;
    if (token.id != CZ_NO_TOKEN && token.id != id)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "the added token \"%s\" has the id %s, but its place in the vocabulary is "
                       "%d; take all files from one tokenizer, or save it again",
                       token.content, cz_double_text(token.id).text, id);
    if (id >= g->next_id)
        g->next_id = id + 1;
    return cz_added_tokens_put(g->added, token.content, id, token.options, err);
}

static cz_status add_unless_known(token_collector *g, declaration token, cz_error *err)
{
    const bool known = token.content && cz_added_tokens_by_content(g->added, token.content);
    return known ? CZ_OK : add(g, token, err);
}

static cz_status add_list(token_collector *g, const cJSON *list, cz_error *err)
{
    for (const cJSON *value = cJSON_GetArrayItem(list, 0); value; value = value->next)
        CZ_TRY(add(g, read_declaration(value, false), err));
    return CZ_OK;
}

static int compare_ids(const void *a, const void *b)
{
    const double first = ((const declaration *)a)->id;
    const double second = ((const declaration *)b)->id;
    return (first > second) - (first < second);
}

/* Reads {"ID": {token}, ...} or the older {"CONTENT": ID, ...}, which cannot change options. */
static cz_status add_table(token_collector *g, const cJSON *table, cz_error *err)
{
    if (!cJSON_IsObject(table))
        return CZ_OK;
    declaration *tokens = NULL;
    CZ_TRY(CZ_NEW(tokens, (size_t)cJSON_GetArraySize(table), err));
    size_t count = 0;
    for (const cJSON *value = table->child; value; value = value->next) {
        if (!cJSON_IsNumber(value)) {
            tokens[count] = read_declaration(value, false);
            tokens[count++].id = (double)strtol(value->string, NULL, 10);
        } else if (!cz_added_tokens_by_content(g->added, value->string)) {
            tokens[count++] =
                (declaration){value->string, value->valuedouble, {.normalized = true}};
        }
    }
    qsort(tokens, count, sizeof *tokens, compare_ids);
    cz_status status = CZ_OK;
    for (size_t i = 0; i < count && status == CZ_OK; i++)
        status = add(g, tokens[i], err);
    free(tokens);
    return status;
}

/* The file whose value for a role, such as "eos_token", counts. */
static const cz_json_file *file_naming(const cz_tokenizer_files *files, const char *role)
{
    return cz_json_get(files->special_map.root, role) ? &files->special_map : &files->config;
}

const char *cz_role_content(const cz_tokenizer_files *files, cz_token_role role)
{
    const cJSON *value = cz_json_get(file_naming(files, role_keys[role])->root, role_keys[role]);
    return value ? read_declaration(value, true).content
                 : cz_tokenizer_class_token(files->tokenizer_class, role);
}

/* Leaves the token's id in `*id`, unless it is empty. */
static cz_status add_special(token_collector *g, declaration token, int32_t *id, cz_error *err)
{
    CZ_TRY(add_unless_known(g, token, err));
    const cz_added_token *added = cz_added_tokens_by_content(g->added, token.content);
    if (!added)
        return CZ_OK;
    *id = added->id;
    return cz_token_list_append(g->special_ids, id, 1, err);
}

/* Takes a token, or a list or an object of them. */
static cz_status add_named(token_collector *g, const cJSON *value, int32_t *id, cz_error *err)
{
    if (!value || cJSON_IsNull(value))
        return CZ_OK;
    if (cJSON_IsString(value) || cz_json_get(value, "content"))
        return add_special(g, read_declaration(value, true), id, err);
    for (const cJSON *member = value->child; member; member = member->next)
        CZ_TRY(add_named(g, member, id, err));
    return CZ_OK;
}

/* transformers would add a default that the vocabulary lacks, but no model has a row for it. */
static cz_status add_default(token_collector *g, const char *content, int32_t *id, cz_error *err)
{
    if (!content || (cz_vocabulary_id(g->vocabulary, content) == CZ_NO_TOKEN &&
                     !cz_added_tokens_by_content(g->added, content)))
        return CZ_OK;
    return add_special(g, (declaration){.content = content, .id = CZ_NO_TOKEN}, id, err);
}

static cz_status add_roles(token_collector *g, const cz_tokenizer_files *files, int32_t *role_ids,
                           cz_error *err)
{
    for (size_t i = 0; i < CZ_LENGTH(role_keys); i++) {
        const cz_json_file *file = file_naming(files, role_keys[i]);
        const cJSON *value = cz_json_get(file->root, role_keys[i]);
        int32_t id = CZ_NO_TOKEN;
        CZ_TRY(cz_in_file(file->path, add_named(g, value, &id, err), err));
        if (i >= CZ_N_TOKEN_ROLES)
            continue;
        if (!value)
            CZ_TRY(add_default(
                g, cz_tokenizer_class_token(files->tokenizer_class, (cz_token_role)i), &id, err));
        role_ids[i] = id;
    }
    return CZ_OK;
}

/* As in transformers 5, add_bos_token and add_eos_token count only without a tokenizer.json. */
static cz_status read_wrapping(cz_tokenizer *tokenizer, const cz_tokenizer_files *files,
                               cz_error *err)
{
    cz_wrapping *wrapping = &tokenizer->wrapping;
    const cJSON *definition = files->definition;
    const char *side = cz_string_at(cz_json_get(definition, "truncation"), "direction", "right");
    side = cz_string_at(files->config.root, "truncation_side", side);
    wrapping->cuts_left = strcmp(side, "left") == 0 || strcmp(side, "Left") == 0;

    const cJSON *component = cz_json_get(definition, "post_processor");
    const int32_t *ids = tokenizer->role_ids;
    if (cz_is_set(component))
        return cz_in_file(files->path, cz_wrapping_read(wrapping, component, tokenizer->n_ids, err),
                          err);
    if (files->tokenizer_class == CZ_TOKENIZER_BERT) {
        cz_wrapping_bert(wrapping, ids[CZ_TOKEN_CLS], ids[CZ_TOKEN_SEP]);
    } else if (files->tokenizer_class == CZ_TOKENIZER_ROBERTA) {
        cz_wrapping_roberta(wrapping, ids[CZ_TOKEN_CLS], ids[CZ_TOKEN_SEP]);
    } else {
        const cJSON *config = definition ? NULL : files->config.root;
        cz_wrapping_plain(
            wrapping,
            cz_flag_at(config, "add_bos_token", false) ? ids[CZ_TOKEN_BEGIN] : CZ_NO_TOKEN,
            cz_flag_at(config, "add_eos_token", false) ? ids[CZ_TOKEN_END] : CZ_NO_TOKEN);
    }
    return CZ_OK;
}

cz_status cz_read_special_tokens(cz_tokenizer *tokenizer, const cz_tokenizer_files *files,
                                 int32_t fallback_end_id, cz_error *err)
{
    token_collector g = {&tokenizer->added, &tokenizer->vocabulary, &tokenizer->special_ids,
                         (int32_t)tokenizer->vocabulary.n_spellings};
    const cJSON *list = cz_json_get(files->definition, "added_tokens");
    const cJSON *table = cz_json_get(files->config.root, "added_tokens_decoder");
    CZ_TRY(cz_in_file(files->path, add_list(&g, list, err), err));
    CZ_TRY(cz_in_file(files->config.path, add_table(&g, table, err), err));
    CZ_TRY(cz_in_file(files->added_list.path, add_table(&g, files->added_list.root, err), err));
    CZ_TRY(add_roles(&g, files, tokenizer->role_ids, err));
    tokenizer->n_ids = cz_max(tokenizer->vocabulary.id_limit, (size_t)g.next_id);
    CZ_TRY(read_wrapping(tokenizer, files, err));
    if (tokenizer->role_ids[CZ_TOKEN_END] == CZ_NO_TOKEN)
        tokenizer->role_ids[CZ_TOKEN_END] = fallback_end_id;
    const bool adds_prefix = cz_normalizer_adds_prefix(&tokenizer->normalizer) ||
                             cz_splitters_prefixing(&tokenizer->splitters) == CZ_PREFIX_ALWAYS;
    return cz_added_tokens_index(&tokenizer->added, &tokenizer->normalizer, adds_prefix, err);
}
