#include "train/prepare/python.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/folders.h"
#include "core/memory.h"
#include "core/numbers.h"
#include "train/hub/environment.h"

#define GREETING "czero " CZ_PREPARE_VERSION
#define INTERPRETER_VARIABLE "CZERO_PYTHON"

/* Exits in silence if czero's package is missing, or too old to have the worker. */
#define START_WORKER                                                                               \
    "import sys\n"                                                                                 \
    "sys.path[:] = filter(None, sys.path)  # Not the current folder.\n"                            \
    "try:\n"                                                                                       \
    "    from czero._prepare._worker import main\n"                                                \
    "except (ImportError, SyntaxError):\n"                                                         \
    "    sys.exit(1)\n"                                                                            \
    "main()"

struct cz_python {
    const cz_log *log;
    pid_t pid; /* 0 once it has been waited for. */
    FILE *channel;
    char *line;
    size_t line_capacity;
};

/* Gives an errno value. */
static int spawn(cz_python *python, char *const *argv)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return errno;
    posix_spawn_file_actions_t actions;
    int code = posix_spawn_file_actions_init(&actions);
    if (code == 0) {
        code = posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
        if (code == 0)
            code = posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
        if (code == 0)
            code = posix_spawnp(&python->pid, argv[0], &actions, NULL, argv, environ);
        posix_spawn_file_actions_destroy(&actions);
    }
    close(ends[1]);
    if (code != 0)
        python->pid = 0;
    python->channel = code == 0 ? fdopen(ends[0], "r") : NULL;
    if (python->channel)
        return 0;
    close(ends[0]);
    return code != 0 ? code : ENOMEM;
}

/* Gives the status of waitpid(). */
static int end_process(cz_python *python)
{
    int status = 0;
    if (python->channel)
        fclose(python->channel);
    while (python->pid > 0 && waitpid(python->pid, &status, 0) < 0 && errno == EINTR)
        continue;
    python->channel = NULL;
    python->pid = 0;
    return status;
}

static cz_status report_end(cz_python *python, cz_error *err)
{
    const int status = end_process(python);
    if (WIFSIGNALED(status))
        return cz_fail(err, CZ_ERR_IO,
                       "czero prepare was ended by signal %d; if memory ran out, free some, or "
                       "split the data",
                       WTERMSIG(status));
    return cz_fail(err, CZ_ERR_IO,
                   "czero prepare ended with status %d and no answer; see what it printed above",
                   WEXITSTATUS(status));
}

static cz_status take_line(const cz_python *python, const cJSON *line, const char *job,
                           cz_python_answer *out, cz_error *err)
{
    const char *result = cJSON_GetStringValue(cz_json_get(line, "result"));
    const char *error = cJSON_GetStringValue(cz_json_get(line, "error"));
    const char *warning = cJSON_GetStringValue(cz_json_get(line, "warning"));
    const char *info = cJSON_GetStringValue(cz_json_get(line, "info"));
    size_t done = 0;
    size_t total = 0;
    if (result)
        return cz_format(&out->result, err, "%s", result);
    if (error) {
        if (!cz_json_size(cz_json_get(line, "row"), &out->failed_row))
            out->failed_row = SIZE_MAX;
        return cz_fail(err, CZ_ERR_FORMAT, "%s", error);
    }
    if (warning)
        cz_log_message(python->log, CZ_LOG_WARNING, "%s", warning);
    if (info)
        cz_log_message(python->log, CZ_LOG_INFO, "%s", info);
    if (cz_json_size(cz_json_get(line, "done"), &done) &&
        cz_json_size(cz_json_get(line, "total"), &total)) {
        const cz_progress progress = {job, "rows", (double)done, (double)total, NULL};
        cz_log_progress(python->log, &progress);
    }
    return CZ_OK;
}

static cz_status read_answer(cz_python *python, const char *job, cz_python_answer *out,
                             cz_error *err)
{
    while (!out->result) {
        const ssize_t nbytes = getline(&python->line, &python->line_capacity, python->channel);
        if (nbytes < 0)
            return report_end(python, err);
        cJSON *line;
        /* What a Python prints as it starts is not for us. */
        if (cz_json_parse(python->line, (size_t)nbytes, job, 1, &line, NULL) != CZ_OK)
            continue;
        const cz_status status = take_line(python, line, job, out, err);
        cJSON_Delete(line);
        CZ_TRY(status);
    }
    return CZ_OK;
}

static bool starts(cz_python *python, char *const *argv)
{
    cz_python_answer answer = {0};
    const bool greets = spawn(python, argv) == 0 &&
                        read_answer(python, "Python", &answer, NULL) == CZ_OK &&
                        strcmp(answer.result, GREETING) == 0;
    free(answer.result);
    if (!greets)
        end_process(python);
    return greets;
}

cz_status cz_python_start(const char *need, const cz_log *log, cz_python **out, cz_error *err)
{
    char *named = getenv(INTERPRETER_VARIABLE);
    const bool is_named = named && *named;
    char *const interpreter[] = {is_named ? named : "python3", "-c", START_WORKER, NULL};
    char *const command[] = {"czero", "prepare", "--worker", NULL};
    CZ_TRY(CZ_NEW(*out, 1, err));
    (*out)->log = log;
    if (starts(*out, interpreter) || (!is_named && starts(*out, command)))
        return CZ_OK;
    cz_python_stop(*out);
    *out = NULL;
    return cz_fail(
        err, CZ_ERR_UNSUPPORTED,
        "%s needs `czero prepare`, from this version's Python package, which %s%s lacks; "
        "in czero's source folder, run:\n  pip install '.[prepare]'",
        need, is_named ? INTERPRETER_VARIABLE "=" : "", interpreter[0]);
}

void cz_python_stop(cz_python *python)
{
    if (!python)
        return;
    end_process(python);
    free(python->line);
    free(python);
}

static bool send_all(const cz_python *python, const char *bytes, size_t nbytes)
{
    while (nbytes > 0) {
        const ssize_t n_sent = send(fileno(python->channel), bytes, nbytes, MSG_NOSIGNAL);
        if (n_sent < 0 && errno != EINTR)
            return false;
        bytes += n_sent > 0 ? n_sent : 0;
        nbytes -= n_sent > 0 ? (size_t)n_sent : 0;
    }
    return true;
}

cz_status cz_python_ask(cz_python *python, cJSON *request, const char *job, cz_python_answer *out,
                        cz_error *err)
{
    *out = (cz_python_answer){.failed_row = SIZE_MAX};
    char *line = cJSON_PrintUnformatted(request);
    cJSON_Delete(request);
    if (!line)
        return cz_fail(err, CZ_ERR_MEMORY, "out of memory while writing JSON; free some memory");
    const bool is_sent =
        python->channel && send_all(python, line, strlen(line)) && send_all(python, "\n", 1);
    cJSON_free(line);
    return is_sent ? read_answer(python, job, out, err) : report_end(python, err);
}

cJSON *cz_request_add(cJSON *request, const char *key, cJSON *value)
{
    if (cJSON_AddItemToObject(request, key, value))
        return request;
    cJSON_Delete(value);
    cJSON_Delete(request);
    return NULL;
}

cJSON *cz_request_add_text(cJSON *request, const char *key, const char *text)
{
    return cz_request_add(request, key, text ? cJSON_CreateString(text) : cJSON_CreateNull());
}

cz_status cz_prepared_folder(const char *kind, char **out, cz_error *err)
{
    char *root = NULL;
    *out = NULL;
    CZ_TRY(cz_hub_locate("CZERO_CACHE", "czero", &root, err));
    cz_status status = cz_format(out, err, "%s/%s-v" CZ_PREPARE_VERSION, root, kind);
    free(root);
    if (status == CZ_OK)
        status = cz_make_folders(cz_system_fs(), *out, err);
    cz_error_prefix(status, err, "the folder for prepared data, which CZERO_CACHE can move");
    return status;
}
