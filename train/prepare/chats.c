#include "train/prepare/chats.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "ckpt/hf/folder/model_files.h"
#include "ckpt/hf/names.h"
#include "core/files.h"
#include "core/folders.h"
#include "core/lock.h"
#include "core/memory.h"
#include "core/numbers.h"
#include "train/prepare/python.h"

#define MAX_FILE_NBYTES (1024 * CZ_MIB)
#define RETRY_NANOSECONDS 20000000

struct cz_prepared_chats {
    const char *jinja;
    const cz_log *log;
    char *need;
    char *tokenizer_folder;
    char *folder;      /* Of the batches under this tokenizer and template. */
    cz_path lock_path; /* Named after the first batch, so that other data waits for nothing. */
    cz_lock lock;
    bool has_turn;
    bool has_waited;
    cz_python *python;
    cz_names warnings; /* Those that have been shown. */
};

static uint64_t hash_text(uint64_t hash, const char *text)
{
    return cz_hash_bytes(hash, text, strlen(text));
}

static cz_status hash_file(const char *path, uint64_t *hash, cz_error *err)
{
    cz_string bytes = {0};
    CZ_TRY(cz_read_bytes(cz_system_fs(), path, MAX_FILE_NBYTES, &bytes, err));
    *hash = cz_hash_bytes(hash_text(*hash, cz_base_name(path)), bytes.data, bytes.length);
    free(bytes.data);
    return CZ_OK;
}

static cz_status hash_other_templates(const char *tokenizer_folder, uint64_t *hash, cz_error *err)
{
    const cz_path folder = cz_path_in(tokenizer_folder, CZ_TEMPLATES_FOLDER);
    cz_names names = {0};
    if (!cz_is_folder(cz_system_fs(), folder.text))
        return CZ_OK;
    cz_status status = cz_list_folder(cz_system_fs(), folder.text, &names, err);
    for (size_t i = 0; i < names.count && status == CZ_OK; i++) {
        if (cz_ends_with(names.names[i], ".jinja"))
            status = hash_file(cz_path_in(folder.text, names.names[i]).text, hash, err);
    }
    cz_names_clear(&names);
    return status;
}

/* Of all that transformers reads. It chooses the tokenizer's class by the model's config. */
static cz_status hash_tokenizer(cz_prepared_chats *chats, cz_repo *repo, uint64_t *hash,
                                cz_error *err)
{
    const char *path;
    for (const char *const *name = cz_tokenizer_file_names(); *name; name++) {
        CZ_TRY(cz_repo_find(repo, *name, &path, err));
        if (path)
            CZ_TRY(hash_file(path, hash, err));
        if (path && !chats->tokenizer_folder)
            CZ_TRY(cz_parent_folder(path, &chats->tokenizer_folder, err));
    }
    if (!chats->tokenizer_folder)
        return cz_fail(err, CZ_ERR_NOT_FOUND, "%s has no tokenizer; give --tokenizer_name",
                       cz_repo_name(repo));
    CZ_TRY(cz_repo_find(repo, CZ_MODEL_CONFIG_FILE, &path, err));
    if (path)
        CZ_TRY(hash_file(path, hash, err));
    return hash_other_templates(chats->tokenizer_folder, hash, err);
}

static cz_status find_folder(cz_prepared_chats *chats, cz_repo *repo, cz_error *err)
{
    uint64_t hash = chats->jinja ? hash_text(1, chats->jinja) : 0;
    char *cache = NULL;
    CZ_TRY(hash_tokenizer(chats, repo, &hash, err));
    cz_status status = cz_prepared_folder("chats", &cache, err);
    if (status == CZ_OK)
        status = cz_format(&chats->folder, err, "%s/%016" PRIx64, cache, hash);
    free(cache);
    return status;
}

cz_status cz_prepared_chats_open(cz_repo *repo, const char *jinja, const char *need,
                                 const cz_log *log, cz_prepared_chats **out, cz_error *err)
{
    CZ_TRY(CZ_NEW(*out, 1, err));
    **out = (cz_prepared_chats){.jinja = jinja, .log = log};
    cz_status status = cz_format(&(*out)->need, err, "%s", need);
    if (status == CZ_OK)
        status = find_folder(*out, repo, err);
    if (status != CZ_OK) {
        cz_prepared_chats_close(*out);
        *out = NULL;
    }
    return status;
}

void cz_prepared_chats_close(cz_prepared_chats *chats)
{
    if (!chats)
        return;
    cz_names_clear(&chats->warnings);
    cz_python_stop(chats->python);
    cz_lock_release(&chats->lock);
    free(chats->folder);
    free(chats->tokenizer_folder);
    free(chats->need);
    free(chats);
}

/* Returns once the file is there, or this process is the one to make it. Where there are no locks,
 * each process is. */
static cz_status await_turn(cz_prepared_chats *chats, const char *path, cz_error *err)
{
    const cz_fs *fs = cz_system_fs();
    while (!chats->has_turn && !cz_is_file(fs, path)) {
        bool is_busy = false;
        CZ_TRY(cz_make_folders(fs, chats->folder, err));
        CZ_TRY(cz_lock_try(fs, chats->lock_path.text, &chats->lock, &is_busy, err));
        chats->has_turn = !is_busy;
        if (!is_busy)
            break;
        if (!chats->has_waited)
            cz_log_message(chats->log, CZ_LOG_INFO,
                           "waiting for another process, which tokenizes the same chats");
        chats->has_waited = true;
        nanosleep(&(struct timespec){.tv_nsec = RETRY_NANOSECONDS}, NULL);
    }
    return CZ_OK;
}

static cz_status start_python(cz_prepared_chats *chats, cz_error *err)
{
    cz_python_answer answer;
    CZ_TRY(cz_python_start(chats->need, chats->log, &chats->python, err));
    cz_log_message(chats->log, CZ_LOG_INFO, "transformers renders %s; the tokens are kept in %s",
                   chats->need, chats->folder);
    cJSON *request = cz_request_add_text(cJSON_CreateObject(), "job", "open");
    request = cz_request_add_text(request, "folder", chats->tokenizer_folder);
    request = cz_request_add_text(request, "template", chats->jinja);
    request = cz_request_add_text(request, "cache", chats->folder);
    CZ_TRY(cz_python_ask(chats->python, request, "tokenizer", &answer, err));
    free(answer.result);
    return CZ_OK;
}

static cz_status make_file(cz_prepared_chats *chats, const char *path, cz_chat_batch *batch,
                           cz_error *err)
{
    cz_python_answer answer;
    if (!chats->python)
        CZ_TRY(start_python(chats, err));
    cJSON *request = cz_request_add_text(cJSON_CreateObject(), "job", "tokenize");
    request = cz_request_add_text(request, "file", path);
    request = cz_request_add(request, "chats", cJSON_CreateRaw(batch->json));
    const cz_status status = cz_python_ask(chats->python, request, "chats", &answer, err);
    batch->failed = cz_min(answer.failed_row, batch->count);
    free(answer.result);
    return status;
}

/* A file has, for each chat, its length, its stop token and its tokens, as 32-bit numbers. Those
 * that are not learnt have their bits inverted. Warnings follow, each with a NUL at its end. */

static cz_status read_chat(const cz_string *file, size_t *offset, size_t index,
                           cz_chat_batch *batch, cz_error *err)
{
    cz_token_list *tokens = &batch->tokens[index];
    cz_token_list *labels = &batch->labels[index];
    const int32_t *numbers = (const void *)(file->data + *offset);
    const size_t n_left = (file->length - *offset) / sizeof *numbers;
    if (n_left < 2 || (size_t)numbers[0] > n_left - 2)
        return cz_fail(err, CZ_ERR_FORMAT, "it is damaged; delete it");
    const size_t count = (size_t)numbers[0];
    if (numbers[1] != CZ_NO_TOKEN)
        batch->stop_id = numbers[1];
    tokens->count = labels->count = 0;
    CZ_TRY(cz_token_list_append(tokens, numbers + 2, count, err));
    CZ_TRY(cz_token_list_append(labels, numbers + 2, count, err));
    for (size_t i = 0; i < count; i++) {
        if (tokens->ids[i] < 0) {
            tokens->ids[i] = ~tokens->ids[i];
            labels->ids[i] = CZ_NO_TOKEN;
        }
    }
    *offset += (2 + count) * sizeof *numbers;
    return CZ_OK;
}

static cz_status warn_once(cz_prepared_chats *chats, const char *warning, cz_error *err)
{
    for (size_t i = 0; i < chats->warnings.count; i++) {
        if (strcmp(chats->warnings.names[i], warning) == 0)
            return CZ_OK;
    }
    cz_log_message(chats->log, CZ_LOG_WARNING, "%s", warning);
    return cz_names_add(&chats->warnings, warning, err);
}

static cz_status read_file(cz_prepared_chats *chats, const char *path, cz_chat_batch *batch,
                           cz_error *err)
{
    cz_string file = {0};
    size_t offset = 0;
    cz_status status = CZ_OK;
    (void)utimensat(AT_FDCWD, path, NULL, 0); /* Pruning goes by the time of the last use. */
    CZ_TRY(cz_read_bytes(cz_system_fs(), path, MAX_FILE_NBYTES, &file, err));
    for (size_t i = 0; i < batch->count && status == CZ_OK; i++)
        status = read_chat(&file, &offset, i, batch, err);
    for (; offset < file.length && status == CZ_OK; offset += strlen(file.data + offset) + 1)
        status = warn_once(chats, file.data + offset, err);
    cz_error_prefix(status, err, "%s", path);
    free(file.data);
    return status;
}

cz_status cz_prepared_chats_encode(cz_prepared_chats *chats, cz_chat_batch *batch, cz_error *err)
{
    const uint64_t hash = hash_text(0, batch->json);
    const cz_name name = cz_name_of("%016" PRIx64 "-%zu.tokens", hash, strlen(batch->json));
    const cz_path path = cz_path_in(chats->folder, name.text);
    batch->failed = batch->count;
    if (!chats->lock_path.text[0])
        chats->lock_path = cz_path_in(chats->folder, cz_name_of("%s.lock", name.text).text);
    const cz_status status = read_file(chats, path.text, batch, err);
    if (status != CZ_ERR_NOT_FOUND)
        return status;
    CZ_TRY(await_turn(chats, path.text, err));
    if (!cz_is_file(cz_system_fs(), path.text))
        CZ_TRY(make_file(chats, path.text, batch, err));
    return read_file(chats, path.text, batch, err);
}
