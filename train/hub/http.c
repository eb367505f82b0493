#include "train/hub/http.h"

#include <ctype.h>
#include <curl/curl.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "core/memory.h"
#include "core/numbers.h"
#include "core/text.h"

#define CONNECT_SECONDS 10L
#define MAX_REDIRECTS 10
#define MAX_TRIES 6
#define MAX_BACKOFF_SECONDS 8
#define MAX_WAIT_SECONDS 3600

struct cz_http {
    const cz_hub_environment *environment;
    const cz_log *log;
    void (*wait)(long seconds);
    char *login; /* Unescaped, or NULL. */
    CURL *curl;  /* One handle, so that requests share a connection. */
    struct curl_slist *public_headers;
    struct curl_slist *private_headers; /* The same and the token. */
    char cause[CURL_ERROR_SIZE];
};

typedef struct transfer {
    cz_http_reply *reply;
    const cz_http_sink *sink; /* NULL for HEAD. */
    size_t asked_offset;
    size_t received_nbytes;
    bool declined_body;
    cz_status sink_status;
    cz_error *err;
} transfer;

static cz_status add_header(struct curl_slist **list, const char *name, const char *value,
                            cz_error *err)
{
    char *line = NULL;
    CZ_TRY(cz_format(&line, err, "%s%s", name, value));
    struct curl_slist *longer = curl_slist_append(*list, line);
    free(line);
    if (!longer)
        return cz_fail(err, CZ_ERR_MEMORY, "out of memory in libcurl; free some memory");
    *list = longer;
    return CZ_OK;
}

static cz_status make_headers(struct curl_slist **list, const char *token, cz_error *err)
{
    CZ_TRY(add_header(list, "User-Agent: czero/", cz_version(), err));
    CZ_TRY(add_header(list, "Accept-Encoding: ", "identity", err));
    return token ? add_header(list, "Authorization: Bearer ", token, err) : CZ_OK;
}

static void really_wait(long seconds)
{
    for (unsigned left = (unsigned)seconds; left > 0;)
        left = sleep(left);
}

cz_status cz_http_open(const cz_hub_environment *environment, const cz_log *log,
                       void (*wait)(long seconds), cz_http **out, cz_error *err)
{
    *out = NULL;
    cz_http *http = NULL;
    cz_status status;

    CZ_TRY(CZ_NEW(http, 1, err));
    http->environment = environment;
    http->log = log;
    http->wait = wait ? wait : really_wait;
    http->curl = curl_easy_init();
    if (http->curl && environment->login)
        http->login = curl_easy_unescape(http->curl, environment->login, 0, NULL);
    if (!http->curl || (environment->login && !http->login))
        CZ_TRY_CLEANUP(cz_fail(err, CZ_ERR_IO, "libcurl cannot start; reinstall it"));
    CZ_TRY_CLEANUP(make_headers(&http->public_headers, NULL, err));
    /* One header carries either the login or the token. As in huggingface_hub, the login wins. */
    const char *token = http->login ? NULL : environment->token;
    CZ_TRY_CLEANUP(make_headers(&http->private_headers, token, err));
    *out = http;
    return CZ_OK;

cleanup:
    cz_http_close(http);
    return status;
}

void cz_http_close(cz_http *http)
{
    if (!http)
        return;
    curl_free(http->login);
    curl_easy_cleanup(http->curl);
    curl_slist_free_all(http->private_headers);
    curl_slist_free_all(http->public_headers);
    free(http);
}

bool cz_http_number(const char *text, char end, size_t *out)
{
    const size_t n_digits = strspn(text, "0123456789");
    *out = strtoull(text, NULL, 10);
    return n_digits > 0 && n_digits <= 18 && text[n_digits] == end;
}

/* Copies the value of a header line into an empty field, if the line has that name. */
static void take_field(const char *line, size_t nbytes, const char *name, char *field)
{
    size_t begin = strlen(name);
    if (*field || nbytes < begin || strncasecmp(line, name, begin) != 0)
        return;
    while (begin < nbytes && isspace((unsigned char)line[begin]))
        begin++;
    while (begin < nbytes && isspace((unsigned char)line[nbytes - 1]))
        nbytes--;
    if (nbytes - begin < CZ_HTTP_FIELD_NBYTES)
        snprintf(field, CZ_HTTP_FIELD_NBYTES, "%.*s", (int)(nbytes - begin), line + begin);
}

static size_t on_header(char *line, size_t size, size_t count, void *context)
{
    cz_http_reply *reply = ((transfer *)context)->reply;
    const size_t nbytes = size * count;
    const char *space = memchr(line, ' ', nbytes);
    if (space && nbytes > 5 && memcmp(line, "HTTP/", 5) == 0) {
        char code[CZ_HTTP_FIELD_NBYTES] = "";
        take_field(space, nbytes - (size_t)(space - line), "", code);
        reply->code = strtol(code, NULL, 10);
        reply->etag[0] = reply->length[0] = reply->range[0] = reply->error_code[0] = '\0';
        reply->rate_limit[0] = '\0';
    }
    take_field(line, nbytes, "X-Repo-Commit:", reply->commit);
    take_field(line, nbytes, "X-Error-Code:", reply->error_code);
    take_field(line, nbytes, "ETag:", reply->etag);
    take_field(line, nbytes, "Content-Length:", reply->length);
    take_field(line, nbytes, "X-Linked-ETag:", reply->linked_etag);
    take_field(line, nbytes, "X-Linked-Size:", reply->linked_size);
    take_field(line, nbytes, "Content-Range:", reply->range);
    take_field(line, nbytes, "RateLimit:", reply->rate_limit);
    return nbytes;
}

static cz_status deliver(transfer *t, const char *bytes, size_t nbytes)
{
    size_t start = 0;
    const char *range = t->reply->range;
    if (t->reply->code == 206 &&
        !(cz_starts_with(range, "bytes ") && cz_http_number(range + 6, '-', &start) &&
          start == t->asked_offset))
        return cz_fail(t->err, CZ_ERR_FORMAT,
                       "the server sent another part of the file than was asked for");
    const size_t offset = start + t->received_nbytes;
    t->received_nbytes += nbytes;
    return t->sink->write(t->sink->context, offset, bytes, nbytes, t->err);
}

/* Returning less than was offered ends the transfer. */
static size_t on_body(char *bytes, size_t size, size_t count, void *context)
{
    transfer *t = context;
    t->declined_body = !t->sink || (t->reply->code != 200 && t->reply->code != 206);
    if (t->declined_body)
        return 0;
    t->sink_status = deliver(t, bytes, size * count);
    return t->sink_status == CZ_OK ? size * count : 0;
}

/* Whether the URL has the endpoint's scheme, host and port, spelt the same. */
static bool is_at_endpoint(const char *url, const char *endpoint)
{
    const size_t host_start = strcspn(endpoint, "/") + 2;
    const size_t origin_length = host_start + strcspn(endpoint + host_start, "/");
    return strncasecmp(url, endpoint, origin_length) == 0 && url[origin_length] == '/';
}

static void configure(cz_http *http, const char *url, transfer *t)
{
    const cz_hub_environment *environment = http->environment;
    CURL *curl = http->curl;
    curl_easy_reset(curl);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    const bool is_private = is_at_endpoint(url, environment->endpoint);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER,
                     is_private ? http->private_headers : http->public_headers);
    if (is_private && http->login)
        curl_easy_setopt(curl, CURLOPT_USERPWD, http->login);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, http->cause);
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, t);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, t);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, CONNECT_SECONDS);
    if (environment->ca_file)
        curl_easy_setopt(curl, CURLOPT_CAINFO, environment->ca_file);
    if (environment->ca_folder)
        curl_easy_setopt(curl, CURLOPT_CAPATH, environment->ca_folder);

    if (!t->sink) {
        curl_easy_setopt(curl, CURLOPT_NOBODY, 1L);
        curl_easy_setopt(curl, CURLOPT_TIMEOUT, environment->answer_seconds);
        return;
    }
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)(256 * CZ_KIB));
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 100L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, environment->stall_seconds);
    char range[32];
    snprintf(range, sizeof range, "%zu-", t->asked_offset);
    if (t->asked_offset > 0)
        curl_easy_setopt(curl, CURLOPT_RANGE, range);
}

/* From `RateLimit: "api";r=0;t=55`, which says that no request remains for 55 seconds, or else from
 * Retry-After. Both round down, hence one second more. */
static long asked_wait(const cz_http *http, const cz_http_reply *reply)
{
    const char *limit = reply->rate_limit + strcspn(reply->rate_limit, ";");
    char digits[10];
    if (reply->code == 429 && sscanf(limit, "; r = 0 ; t = %9[0-9]", digits) == 1)
        return strtol(digits, NULL, 10) + 1;
    curl_off_t seconds = 0;
    curl_easy_getinfo(http->curl, CURLINFO_RETRY_AFTER, &seconds);
    return seconds > 0 ? (long)cz_min((size_t)seconds, INT32_MAX) + 1 : 0;
}

static cz_status perform(cz_http *http, const char *url, transfer *t)
{
    cz_http_reply *reply = t->reply;
    configure(http, url, t);
    reply->code = 0;
    t->declined_body = false;
    const CURLcode result = curl_easy_perform(http->curl);
    CZ_TRY(t->sink_status);
    if (result == CURLE_OK || t->declined_body) {
        reply->may_pass = reply->code == 408 || reply->code == 429 || reply->code >= 500;
        reply->wait_seconds = reply->may_pass ? asked_wait(http, reply) : 0;
        return CZ_OK;
    }
    long sent_nbytes = 0;
    curl_easy_getinfo(http->curl, CURLINFO_REQUEST_SIZE, &sent_nbytes);
    reply->no_server = sent_nbytes == 0;
    const bool distrusted =
        result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE;
    reply->may_pass = !distrusted && result != CURLE_URL_MALFORMAT;
    /* libcurl quotes a proxy's address that it cannot parse, with any password in it. */
    const bool is_fit_to_show = http->cause[0] && !cz_starts_with(http->cause, "Unsupported proxy");
    return cz_fail(t->err, CZ_ERR_IO, "%s%s",
                   is_fit_to_show ? http->cause : curl_easy_strerror(result),
                   distrusted ? " (SSL_CERT_FILE names the certificates to trust)" : "");
}

/* Replaces `*url` with where the last answer leads. */
static cz_status take_redirect(cz_http *http, char **url, cz_error *err)
{
    const char *target = NULL;
    curl_easy_getinfo(http->curl, CURLINFO_REDIRECT_URL, &target);
    const bool is_safe =
        target && (cz_starts_with(target, "https://") ||
                   (cz_starts_with(target, "http://") && cz_starts_with(*url, "http://")));
    if (!is_safe)
        return cz_fail(err, CZ_ERR_IO, "the server redirects to an address that is not https");
    free(*url);
    return cz_format(url, err, "%s", target);
}

static bool is_final(const transfer *t)
{
    const cz_http_reply *reply = t->reply;
    const bool says_all = *reply->commit && *reply->linked_etag && *reply->linked_size;
    return reply->code / 100 != 3 || (!t->sink && says_all);
}

/* Redirects are followed here, so that one rule decides where the token goes. */
static cz_status request(cz_http *http, const char *first_url, transfer *t)
{
    *t->reply = (cz_http_reply){0};
    char *url = NULL;
    cz_status status;

    CZ_TRY(cz_format(&url, t->err, "%s", first_url));
    for (size_t n_redirects = 0; n_redirects <= MAX_REDIRECTS; n_redirects++) {
        status = perform(http, url, t);
        if (status != CZ_OK || is_final(t))
            goto cleanup;
        CZ_TRY_CLEANUP(take_redirect(http, &url, t->err));
    }
    status = cz_fail(t->err, CZ_ERR_IO, "the server redirects more than %d times", MAX_REDIRECTS);

cleanup:
    free(url);
    return status;
}

cz_status cz_http_head(cz_http *http, const char *url, cz_http_reply *reply, cz_error *err)
{
    transfer t = {.reply = reply, .err = err};
    return request(http, url, &t);
}

cz_status cz_http_get(cz_http *http, const char *url, size_t offset, cz_http_sink sink,
                      cz_http_reply *reply, cz_error *err)
{
    transfer t = {.reply = reply, .sink = &sink, .asked_offset = offset, .err = err};
    return request(http, url, &t);
}

bool cz_http_wait_to_retry(cz_http *http, const cz_http_reply *reply, size_t n_failures,
                           const char *file, const char *cause)
{
    if (!reply->may_pass || n_failures >= MAX_TRIES || reply->wait_seconds > MAX_WAIT_SECONDS)
        return false;
    const long backoff = (long)cz_min((size_t)1 << (n_failures - 1), MAX_BACKOFF_SECONDS);
    const long seconds = reply->wait_seconds > 0 ? reply->wait_seconds : backoff;
    cz_log_message(http->log, CZ_LOG_WARNING, "getting %s: %s; trying again in %ld s", file, cause,
                   seconds);
    http->wait(seconds);
    return true;
}

cz_status cz_http_refusal(const cz_http_reply *reply, cz_error *cause)
{
    if (reply->wait_seconds > 0)
        return cz_fail(cause, CZ_ERR_IO,
                       "the server answers HTTP %ld and asks for a pause of %ld s", reply->code,
                       reply->wait_seconds);
    return cz_fail(cause, CZ_ERR_IO, "the server answers HTTP %ld", reply->code);
}
