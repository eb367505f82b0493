/* Finds and parses a tokenizer's files. */
#include "train/tokenizer/components.h"

#include "core/memory.h"
#include "core/numbers.h"
#include "core/system.h"

static cz_status load_if_there(const cz_fs *fs, cz_repo *repo, const char *name, cz_json_file *file,
                               cz_error *err)
{
    CZ_TRY(cz_repo_find(repo, name, &file->path, err));
    if (!file->path)
        return CZ_OK;
    return cz_json_load_masked(fs, file->path, CZ_MAX_TOKENIZER_FILE_NBYTES, &file->root, err);
}

static cz_status find_vocabulary(cz_repo *repo, cz_tokenizer_files *files, cz_error *err)
{
    /* In the order of cz_tokenizer_form. */
    static const char *const names[] = {"tokenizer.json", "vocab.json", "vocab.txt",
                                        "tokenizer.model"};
    for (size_t i = 0; i < CZ_LENGTH(names); i++) {
        files->form = (enum cz_tokenizer_form)i;
        CZ_TRY(cz_repo_find(repo, names[i], &files->path, err));
        if (files->path && files->form == CZ_FORM_MERGES)
            CZ_TRY(cz_repo_find(repo, "merges.txt", &files->merges_path, err));
        if (files->path && (files->form != CZ_FORM_MERGES || files->merges_path))
            return CZ_OK;
    }
    return cz_fail(err, CZ_ERR_NOT_FOUND,
                   "found no tokenizer in %s: no tokenizer.json, vocab.json with merges.txt, "
                   "vocab.txt or tokenizer.model; name one with --tokenizer_name",
                   cz_repo_name(repo));
}

/* The model_type that the files themselves suggest. */
static const char *likely_model_type(const cz_tokenizer_files *files)
{
    static const char *const of_form[] = {"", "gpt2", "bert", "llama"};
    const cJSON *definition = files->definition;
    if (cz_has_type(cz_json_get(definition, "post_processor"), "RobertaProcessing"))
        return "roberta";
    if (cz_has_type(cz_json_get(definition, "pre_tokenizer"), "BertPreTokenizer"))
        return "bert";
    return of_form[files->form];
}

/* Without tokenizer.json, only the class says what is done with the vocabulary. */
static bool class_fits(const cz_tokenizer_files *files)
{
    switch (files->form) {
    case CZ_FORM_MERGES:
        return files->tokenizer_class == CZ_TOKENIZER_GPT2 ||
               files->tokenizer_class == CZ_TOKENIZER_ROBERTA ||
               files->tokenizer_class == CZ_TOKENIZER_QWEN2;
    case CZ_FORM_WORD_LIST:
        return files->tokenizer_class == CZ_TOKENIZER_BERT;
    case CZ_FORM_SENTENCEPIECE:
        return files->tokenizer_class == CZ_TOKENIZER_LLAMA;
    default:
        return true;
    }
}

static cz_status choose_class(cz_repo *repo, cz_tokenizer_files *files, cz_error *err)
{
    cz_json_file model = {0};
    const char *name = cz_string_at(files->config.root, "tokenizer_class", NULL);
    if (!name) {
        CZ_TRY(load_if_there(files->fs, repo, "config.json", &model, err));
        name = cz_string_at(model.root, "model_type", likely_model_type(files));
        name = cz_string_at(model.root, "tokenizer_class", name);
    }
    files->tokenizer_class = cz_tokenizer_class_named(name);
    cz_status status = CZ_OK;
    if (!class_fits(files))
        status = cz_refuse_in_tokenizer("in place of a tokenizer.json, this file for", name, err);
    cJSON_Delete(model.root);
    return cz_in_file(files->path, status, err);
}

static cz_status load_files(cz_repo *repo, cz_tokenizer_files *files, cz_error *err)
{
    CZ_TRY(find_vocabulary(repo, files, err));
    if (files->form == CZ_FORM_DEFINITION)
        CZ_TRY(cz_json_load(files->fs, files->path, CZ_MAX_TOKENIZER_FILE_NBYTES,
                            &files->definition, err));
    CZ_TRY(load_if_there(files->fs, repo, "tokenizer_config.json", &files->config, err));
    CZ_TRY(choose_class(repo, files, err));
    /* transformers reads the two older files only if the config does not list the added tokens. */
    if (cz_json_get(files->config.root, "added_tokens_decoder"))
        return CZ_OK;
    CZ_TRY(load_if_there(files->fs, repo, "special_tokens_map.json", &files->special_map, err));
    return load_if_there(files->fs, repo, "added_tokens.json", &files->added_list, err);
}

static void clear_files(cz_tokenizer_files *files)
{
    cJSON_Delete(files->added_list.root);
    cJSON_Delete(files->special_map.root);
    cJSON_Delete(files->config.root);
    cJSON_Delete(files->definition);
    /* The trees are many small blocks, ten times the files in all. */
    cz_return_freed_memory();
}

cz_status cz_tokenizer_open_on(const cz_fs *fs, cz_repo *repo, int32_t fallback_end_id,
                               cz_tokenizer **out, cz_error *err)
{
    *out = NULL;
    cz_tokenizer *tokenizer = NULL;
    cz_tokenizer_files files = {.fs = fs};
    cz_status status;

    CZ_TRY(CZ_NEW(tokenizer, 1, err));
    tokenizer->repo = repo;
    CZ_TRY_CLEANUP(CZ_NEW(tokenizer->encoders, cz_thread_count(), err));
    tokenizer->n_encoders = cz_thread_count();
    CZ_TRY_CLEANUP(load_files(repo, &files, err));
    CZ_TRY_CLEANUP(cz_read_components(tokenizer, &files, err));
    CZ_TRY_CLEANUP(cz_read_special_tokens(tokenizer, &files, fallback_end_id, err));
    *out = tokenizer;
    tokenizer = NULL;

cleanup:
    cz_tokenizer_close(tokenizer);
    clear_files(&files);
    return status;
}

cz_status cz_tokenizer_open(cz_repo *repo, int32_t fallback_end_id, cz_tokenizer **out,
                            cz_error *err)
{
    return cz_tokenizer_open_on(cz_system_fs(), repo, fallback_end_id, out, err);
}

static void clear_encoder(cz_encoder *encoder)
{
    cz_bpe_scratch_free(encoder->merging);
    cz_split_scratch_clear(&encoder->splitting);
    free(encoder->normalized[0].data);
    free(encoder->normalized[1].data);
}

void cz_tokenizer_close(cz_tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    for (size_t i = 0; i < tokenizer->n_encoders; i++)
        clear_encoder(&tokenizer->encoders[i]);
    free(tokenizer->encoders);
    free(tokenizer->special_ids.ids);
    cz_bpe_free(tokenizer->bpe);
    cz_vocabulary_clear(&tokenizer->vocabulary);
    cz_splitters_clear(&tokenizer->splitters);
    cz_added_tokens_clear(&tokenizer->added);
    free(tokenizer);
}
