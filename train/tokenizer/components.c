/* Sets up the components that a tokenizer's files describe, and refuses those that czero lacks. */
#include "train/tokenizer/components.h"

#include <stdlib.h>

#include "core/files.h"

static cz_status refuse_options(const cJSON *object, const char *const *keys, cz_error *err)
{
    for (; *keys; keys++) {
        if (cz_is_set(cz_json_get(object, *keys)))
            return cz_refuse_in_tokenizer("the option", *keys, err);
    }
    return CZ_OK;
}

/* Takes "left right", which it cuts in two. */
static cz_status add_merge_line(cz_bpe *bpe, char *line, cz_error *err)
{
    if (cz_starts_with(line, "#version"))
        return CZ_OK;
    char *space = strchr(line, ' ');
    if (!space || strchr(space + 1, ' '))
        return cz_fail(err, CZ_ERR_FORMAT,
                       "the merge \"%s\" is not two tokens with a space between; save the "
                       "tokenizer again",
                       line);
    *space = '\0';
    return cz_bpe_add_merge(bpe, line, space + 1, err);
}

static cz_status add_merge(cz_bpe *bpe, const cJSON *merge, cz_error *err)
{
    if (cJSON_IsString(merge))
        return add_merge_line(bpe, merge->valuestring, err);
    const char *left = cJSON_GetStringValue(cJSON_GetArrayItem(merge, 0));
    const char *right = cJSON_GetStringValue(cJSON_GetArrayItem(merge, 1));
    if (!left || !right || cJSON_GetArraySize(merge) != 2)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "a merge is neither a string nor two strings; save the tokenizer again");
    return cz_bpe_add_merge(bpe, left, right, err);
}

static cz_status read_bpe(cz_tokenizer *tokenizer, const cJSON *model, cz_error *err)
{
    static const char *const unsupported[] = {"dropout", "continuing_subword_prefix",
                                              "end_of_word_suffix", NULL};
    const cJSON *merges = cz_json_get(model, "merges");
    if (!cJSON_IsArray(merges))
        return cz_refuse_in_tokenizer("a model without", "merges", err);
    CZ_TRY(refuse_options(model, unsupported, err));
    CZ_TRY(cz_vocabulary_read(&tokenizer->vocabulary, cz_json_get(model, "vocab"), err));
    const cz_bpe_options options = {
        .is_byte_level = tokenizer->splitters.is_byte_level,
        .ignore_merges = cz_flag_at(model, "ignore_merges", false),
        .byte_fallback = cz_flag_at(model, "byte_fallback", false),
        .unknown = cz_string_at(model, "unk_token", NULL),
        .fuse_unknown = cz_flag_at(model, "fuse_unk", false),
    };
    CZ_TRY(cz_bpe_create(&tokenizer->vocabulary, options, &tokenizer->bpe, err));
    for (const cJSON *merge = merges->child; merge; merge = merge->next)
        CZ_TRY(add_merge(tokenizer->bpe, merge, err));
    return CZ_OK;
}

static cz_status read_wordpiece(cz_tokenizer *tokenizer, const cJSON *model, cz_error *err)
{
    if (tokenizer->splitters.is_byte_level)
        return cz_refuse_in_tokenizer("after ByteLevel, the model", "WordPiece", err);
    CZ_TRY(cz_vocabulary_read(&tokenizer->vocabulary, cz_json_get(model, "vocab"), err));
    return cz_wordpiece_read(&tokenizer->wordpiece, model,
                             cz_string_at(model, "unk_token", "[UNK]"), &tokenizer->vocabulary,
                             err);
}

/* Old files leave the type out. */
static const char *model_type(const cJSON *model)
{
    const char *likely = "BPE";
    if (cz_json_get(model, "max_input_chars_per_word"))
        likely = "WordPiece";
    if (cz_json_get(model, "unk_id"))
        likely = "Unigram";
    return cz_string_at(model, "type", likely);
}

static cz_status read_definition(cz_tokenizer *tokenizer, const cJSON *root, const cJSON *config,
                                 cz_error *err)
{
    const cJSON *model = cz_json_get(root, "model");
    const bool is_bpe = strcmp(model_type(model), "BPE") == 0;
    if (!is_bpe && strcmp(model_type(model), "WordPiece") != 0)
        return cz_refuse_in_tokenizer("the model", model_type(model), err);
    CZ_TRY(
        cz_normalizer_read(&tokenizer->normalizer, cz_json_get(root, "normalizer"), config, err));
    CZ_TRY(
        cz_splitters_read(&tokenizer->splitters, cz_json_get(root, "pre_tokenizer"), config, err));
    return is_bpe ? read_bpe(tokenizer, model, err) : read_wordpiece(tokenizer, model, err);
}

/* `line` has no spaces at its end, and `index` counts from 0. */
typedef cz_status line_reader(cz_tokenizer *tokenizer, char *line, size_t index, cz_error *err);

static cz_status read_lines(cz_tokenizer *tokenizer, const cz_fs *fs, const char *path,
                            line_reader *read, cz_error *err)
{
    cz_string text;
    CZ_TRY(cz_read_text(fs, path, CZ_MAX_TOKENIZER_FILE_NBYTES, &text, err));
    cz_status status = CZ_OK;
    if (text.length == 0)
        status =
            cz_fail(err, CZ_ERR_FORMAT, "%s is empty; download or save the tokenizer again", path);
    /* Among lines that end in LF, a CR may be part of a token. */
    const char *line_end = text.length > 0 && strchr(text.data, '\n') ? "\n" : "\r";
    for (size_t start = 0, index = 0; start < text.length && status == CZ_OK; index++) {
        char *line = text.data + start;
        size_t length = strcspn(line, line_end);
        start += length + 1;
        while (length > 0 && cz_is_space(cz_character_at(line + cz_previous_offset(line, length))))
            length = cz_previous_offset(line, length);
        line[length] = '\0';
        status = read(tokenizer, line, index, err);
        cz_error_prefix(status, err, "%s, line %zu", path, index + 1);
    }
    free(text.data);
    return status;
}

static cz_status read_merge_line(cz_tokenizer *tokenizer, char *line, size_t index, cz_error *err)
{
    (void)index;
    return *line ? add_merge_line(tokenizer->bpe, line, err) : CZ_OK;
}

static cz_status read_word_line(cz_tokenizer *tokenizer, char *line, size_t index, cz_error *err)
{
    return cz_vocabulary_add(&tokenizer->vocabulary, line, strlen(line), index, err);
}

static cz_status read_merges_form(cz_tokenizer *tokenizer, const cz_tokenizer_files *files,
                                  cz_error *err)
{
    const bool adds_prefix = cz_flag_at(files->config.root, "add_prefix_space", false);
    if (files->tokenizer_class == CZ_TOKENIZER_QWEN2) {
        CZ_TRY(cz_normalizer_add_form(&tokenizer->normalizer, (cz_normal_form){.composed = true},
                                      err));
        CZ_TRY(cz_splitters_add_qwen2(&tokenizer->splitters, adds_prefix, err));
    } else {
        CZ_TRY(cz_splitters_add_gpt2(&tokenizer->splitters, adds_prefix, err));
    }
    cJSON *object = NULL;
    CZ_TRY(cz_json_load(files->fs, files->path, CZ_MAX_TOKENIZER_FILE_NBYTES, &object, err));
    const cz_status status = cz_vocabulary_read(&tokenizer->vocabulary, object, err);
    cJSON_Delete(object);
    CZ_TRY(cz_in_file(files->path, status, err));
    CZ_TRY(cz_bpe_create(&tokenizer->vocabulary, (cz_bpe_options){.is_byte_level = true},
                         &tokenizer->bpe, err));
    return read_lines(tokenizer, files->fs, files->merges_path, read_merge_line, err);
}

static cz_status read_word_list_form(cz_tokenizer *tokenizer, const cz_tokenizer_files *files,
                                     cz_error *err)
{
    CZ_TRY(cz_normalizer_add_bert(&tokenizer->normalizer, NULL, files->config.root, err));
    CZ_TRY(cz_splitters_add_bert(&tokenizer->splitters, err));
    CZ_TRY(read_lines(tokenizer, files->fs, files->path, read_word_line, err));
    const char *unknown = cz_role_content(files, CZ_TOKEN_UNKNOWN);
    const cz_status status = cz_wordpiece_read(
        &tokenizer->wordpiece, NULL, unknown ? unknown : "[UNK]", &tokenizer->vocabulary, err);
    return cz_in_file(files->path, status, err);
}

cz_status cz_read_components(cz_tokenizer *tokenizer, const cz_tokenizer_files *files,
                             cz_error *err)
{
    static const char *const unsupported[] = {"split_special_tokens", "fix_mistral_regex", NULL};
    const cJSON *config = files->config.root;
    CZ_TRY(cz_in_file(files->config.path, refuse_options(config, unsupported, err), err));
    switch (files->form) {
    case CZ_FORM_MERGES:
        return read_merges_form(tokenizer, files, err);
    case CZ_FORM_WORD_LIST:
        return read_word_list_form(tokenizer, files, err);
    case CZ_FORM_SENTENCEPIECE:
        return cz_read_sentencepiece(tokenizer, files, err);
    default:
        return cz_in_file(files->path, read_definition(tokenizer, files->definition, config, err),
                          err);
    }
}
