#include "train/hub/environment.h"

#include <ctype.h>
#include <math.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "core/files.h"
#include "core/folders.h"
#include "core/numbers.h"

#define DEFAULT_TIMEOUT_SECONDS 10
#define MAX_TIMEOUT_SECONDS 300
#define MAX_TOKEN_NBYTES (64 * CZ_KIB)
#define MAX_NAME_LENGTH 255
#define NAME_FORMAT "%255[A-Za-z0-9_]"

/* An empty variable counts as unset. */
static const char *variable_or(const char *name, const char *fallback)
{
    const char *value = getenv(name);
    return value && *value ? value : fallback;
}

static bool is_on(const char *name)
{
    const char *value = variable_or(name, "");
    return strcmp(value, "1") == 0 || strcasecmp(value, "on") == 0 ||
           strcasecmp(value, "yes") == 0 || strcasecmp(value, "true") == 0;
}

static long read_timeout(const char *name)
{
    const double seconds = strtod(variable_or(name, ""), NULL);
    return seconds > 0 ? (long)ceil(fmin(seconds, MAX_TIMEOUT_SECONDS)) : DEFAULT_TIMEOUT_SECONDS;
}

/* The length of the $NAME or ${NAME} that `text` starts with, or 0 unless that variable is set. */
static size_t match_variable(const char *text, const char **value)
{
    char name[MAX_NAME_LENGTH + 1];
    int length = 0;
    if (sscanf(text, "${" NAME_FORMAT "}%n", name, &length) != 1)
        (void)sscanf(text, "$" NAME_FORMAT "%n", name, &length);
    *value = length > 0 ? getenv(name) : NULL;
    return *value ? (size_t)length : 0;
}

/* Appends the home folder for a leading tilde, and moves `*path` past that. */
static cz_status append_home(cz_string *expanded, const char **path, cz_error *err)
{
    if (strcmp(*path, "~") != 0 && !cz_starts_with(*path, "~/"))
        return CZ_OK;
    const char *home = variable_or("HOME", NULL);
    const struct passwd *user = home ? NULL : getpwuid(getuid());
    if (user)
        home = user->pw_dir;
    if (!home)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "there is no home folder to keep models in; set HF_HOME to a folder");
    ++*path;
    return cz_string_format(expanded, err, "%s", home);
}

/* Copies a path, with a leading tilde and the variables that are set replaced by their values. */
static cz_status expand_path(const char *path, const char *suffix, char **out, cz_error *err)
{
    cz_string expanded = {0};
    cz_status status;

    CZ_TRY_CLEANUP(append_home(&expanded, &path, err));
    while (*path) {
        const char *value;
        const size_t length = match_variable(path, &value);
        if (length > 0)
            CZ_TRY_CLEANUP(cz_string_format(&expanded, err, "%s", value));
        else
            CZ_TRY_CLEANUP(cz_string_append(&expanded, path, 1, err));
        path += cz_max(length, 1);
    }
    status = cz_format(out, err, "%s%s", expanded.data ? expanded.data : "", suffix);

cleanup:
    free(expanded.data);
    return status;
}

/* The path `chosen` by a variable of its own, or else `name` within HF_HOME. */
static cz_status locate(const char *chosen, const char *name, char **out, cz_error *err)
{
    if (chosen)
        return expand_path(chosen, "", out, err);
    const char *hf_home = variable_or("HF_HOME", NULL);
    char *folder = NULL;
    CZ_TRY(expand_path(hf_home ? hf_home : variable_or("XDG_CACHE_HOME", "~/.cache"),
                       hf_home ? "" : "/huggingface", &folder, err));
    const cz_status status = cz_join(folder, name, out, err);
    free(folder);
    return status;
}

cz_status cz_hub_locate(const char *variable, const char *name, char **out, cz_error *err)
{
    return locate(variable_or(variable, NULL), name, out, err);
}

/* The token goes into a header line, so it must be one word. No message shows it. */
static cz_status take_token(const char *text, const char *source, char **out, cz_error *err)
{
    const char *const spaces = " \t\r\n";
    text += strspn(text, spaces);
    size_t length = 0;
    while (isgraph((unsigned char)text[length]))
        length++;
    if (text[length + strspn(text + length, spaces)] != '\0')
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%s holds more than a token; put only the token there, which starts "
                       "with hf_",
                       source);
    return length > 0 ? cz_format(out, err, "%.*s", (int)length, text) : CZ_OK;
}

/* The value of hf_token in the section [oauth-PROFILE], or NULL. It cuts `text` into lines. */
static const char *find_stored_token(char *text, const char *profile)
{
    bool in_section = false;
    char *rest = NULL;
    for (char *line = strtok_r(text, "\r\n", &rest); line; line = strtok_r(NULL, "\r\n", &rest)) {
        char name[MAX_NAME_LENGTH + 1];
        int value_start = 0;
        if (line[0] == '[')
            in_section = sscanf(line, "[oauth-%255[^]]", name) == 1 && strcmp(name, profile) == 0;
        else if (in_section && sscanf(line, NAME_FORMAT " =%n", name, &value_start) == 1 &&
                 value_start > 0 && strcmp(name, "hf_token") == 0)
            return line + value_start;
    }
    return NULL;
}

/* A profile that is not stored gives no token, and never that of another account. */
static cz_status read_profile_token(const char *profile, char **out, cz_error *err)
{
    char *token_path = NULL;
    char *path = NULL;
    cz_string text = {0};
    cz_status status;

    CZ_TRY_CLEANUP(cz_hub_locate("HF_TOKEN_PATH", "token", &token_path, err));
    const int folder_length = (int)(cz_base_name(token_path) - token_path);
    CZ_TRY_CLEANUP(cz_format(&path, err, "%.*sstored_tokens", folder_length, token_path));
    if (cz_read_text(cz_system_fs(), path, CZ_MIB, &text, NULL) == CZ_OK) {
        const char *token = find_stored_token(text.data, profile);
        if (token)
            status = take_token(token, path, out, err);
    }

cleanup:
    free(text.data);
    free(path);
    free(token_path);
    return status;
}

static cz_status read_token(const char *profile, char **out, cz_error *err)
{
    if (is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
        return CZ_OK;
    if (profile)
        return read_profile_token(profile, out, err);
    const char *token = variable_or("HF_TOKEN", variable_or("HUGGING_FACE_HUB_TOKEN", NULL));
    if (token)
        return take_token(token, "HF_TOKEN", out, err);

    /* A file that cannot be read, as in an HF_HOME that several people share, is no token. */
    char *path = NULL;
    cz_string text = {0};
    cz_status status = CZ_OK;
    if (cz_hub_locate("HF_TOKEN_PATH", "token", &path, NULL) == CZ_OK &&
        cz_read_text(cz_system_fs(), path, MAX_TOKEN_NBYTES, &text, NULL) == CZ_OK)
        status = take_token(text.data, path, out, err);
    free(text.data);
    free(path);
    return status;
}

/* Takes the login out of the address, so that no message can show it. For the same reason, the
 * errors here do not quote HF_ENDPOINT. */
static cz_status read_endpoint(cz_hub_environment *environment, cz_error *err)
{
    const char *url = variable_or("HF_ENDPOINT", "https://huggingface.co");
    if (!cz_starts_with(url, "https://") && !cz_starts_with(url, "http://"))
        return cz_fail(err, CZ_ERR_CONFIG, "HF_ENDPOINT is no web address; start it with https://");
    const int scheme_length = (int)(strcspn(url, "/") + strlen("//"));
    const char *host = url + scheme_length;

    const char *at = strrchr(host, '@');
    if (at && at > host + strcspn(host, "/?#"))
        return cz_fail(err, CZ_ERR_CONFIG,
                       "it is unclear where the host starts in HF_ENDPOINT; in a password write "
                       "/ ? # as %%2F %%3F %%23, and in a path write @ as %%40");
    if (at) {
        CZ_TRY(cz_format(&environment->login, err, "%.*s", (int)(at - host), host));
        host = at + 1;
    }
    size_t length = strlen(host);
    while (length > 0 && host[length - 1] == '/')
        length--;
    if (length == 0)
        return cz_fail(err, CZ_ERR_CONFIG, "HF_ENDPOINT names no host; give the hub's address");
    return cz_format(&environment->endpoint, err, "%.*s%.*s", scheme_length, url, (int)length,
                     host);
}

cz_status cz_hub_environment_read(cz_hub_environment *environment, cz_error *err)
{
    environment->offline = is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE");
    environment->answer_seconds = read_timeout("HF_HUB_ETAG_TIMEOUT");
    environment->stall_seconds = read_timeout("HF_HUB_DOWNLOAD_TIMEOUT");

    const char *ca_file = variable_or(
        "REQUESTS_CA_BUNDLE", variable_or("CURL_CA_BUNDLE", variable_or("SSL_CERT_FILE", NULL)));
    if (ca_file)
        CZ_TRY(expand_path(ca_file, "", &environment->ca_file, err));
    const char *ca_folder = variable_or("SSL_CERT_DIR", NULL);
    if (ca_folder)
        CZ_TRY(expand_path(ca_folder, "", &environment->ca_folder, err));

    const char *cache = variable_or("HF_HUB_CACHE", variable_or("HUGGINGFACE_HUB_CACHE", NULL));
    CZ_TRY(locate(cache, "hub", &environment->cache_folder, err));
    CZ_TRY(read_endpoint(environment, err));
    const char *profile = variable_or("HF_PROFILE", NULL);
    if (profile)
        CZ_TRY(cz_format(&environment->profile, err, "%s", profile));
    return read_token(profile, &environment->token, err);
}

void cz_hub_environment_clear(cz_hub_environment *environment)
{
    free(environment->cache_folder);
    free(environment->endpoint);
    free(environment->login);
    free(environment->profile);
    free(environment->token);
    free(environment->ca_file);
    free(environment->ca_folder);
    *environment = (cz_hub_environment){0};
}
