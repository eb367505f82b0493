#include "tests/train/hub/mock_hub.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/text.h"
#include "tests/support/support.h"

#define SHORT_FILE_NBYTES 90

typedef struct request {
    int socket;
    bool is_head;
    char route[16]; /* "resolve", or "store" after a redirect. */
    char revision[64];
    char file[128];
    size_t range_start;
} request;

char mock_byte(const char *commit, size_t offset)
{
    return (char)cz_mix((uint64_t)commit[0], offset);
}

static __attribute__((format(printf, 2, 3))) void send_head(const request *r, const char *format,
                                                            ...)
{
    char head[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(head, sizeof head, format, args);
    va_end(args);
    char whole[sizeof head + 64];
    snprintf(whole, sizeof whole, "HTTP/1.1 %s\r\nConnection: close\r\n\r\n", head);
    send(r->socket, whole, strlen(whole), MSG_NOSIGNAL);
}

static void send_bytes(const request *r, const char *commit, size_t begin, size_t end)
{
    char chunk[4096];
    for (; begin < end; begin += sizeof chunk) {
        const size_t nbytes = cz_min(sizeof chunk, end - begin);
        for (size_t i = 0; i < nbytes; i++)
            chunk[i] = mock_byte(commit, begin + i);
        send(r->socket, chunk, nbytes, MSG_NOSIGNAL);
    }
}

static void send_file(mock_hub *hub, const request *r, const char *commit, size_t nbytes)
{
    mock_behaviour *behaviour = &hub->behaviour;
    const size_t begin = behaviour->ignores_ranges ? 0 : r->range_start;
    const bool is_cut = behaviour->n_cut_downloads > 0;
    const bool stalls = is_cut && behaviour->stalls;
    behaviour->n_cut_downloads -= is_cut;
    if (behaviour->n_damaged_downloads > 0) {
        behaviour->n_damaged_downloads--;
        commit = "damaged";
    }
    nbytes += behaviour->sends_too_much;
    hub->last_range_start = r->range_start;
    send_head(r, "%s\r\nContent-Length: %zu\r\nContent-Range: bytes %zu-%zu/%zu",
              begin > 0 ? "206 Partial" : "200 OK", nbytes - begin, begin, nbytes - 1, nbytes);
    send_bytes(r, commit, begin, is_cut ? nbytes / 3 : nbytes);
    char byte;
    if (stalls)
        recv(r->socket, &byte, 1, 0); /* Until the client gives up. */
}

static void answer(mock_hub *hub, const request *r)
{
    const mock_behaviour *behaviour = &hub->behaviour;
    const bool is_branch =
        strcmp(r->revision, "main") == 0 || strcmp(r->revision, "refs%2Fpr%2F1") == 0;
    const char *commit = is_branch ? behaviour->main_commit : r->revision;
    const bool is_weights = strcmp(r->file, "model.safetensors") == 0;
    const size_t nbytes = is_weights ? MOCK_WEIGHTS_NBYTES : SHORT_FILE_NBYTES;
    char made_etag[64];
    snprintf(made_etag, sizeof made_etag, "%.3s-%.5s", commit, r->file);
    const char *etag = behaviour->etag ? behaviour->etag : made_etag;
    const bool redirects = behaviour->store_url && strcmp(r->route, "resolve") == 0;

    if (strlen(commit) != 40)
        send_head(r, "404 Not Found\r\nX-Error-Code: RevisionNotFound");
    else if (strstr(r->file, "missing") && !behaviour->is_mirror)
        send_head(r, "404 Not Found\r\nX-Error-Code: EntryNotFound\r\nX-Repo-Commit: %s", commit);
    else if (strstr(r->file, "missing"))
        send_head(r, "404 Not Found");
    else if (redirects) /* Large files go to another host, and the others stay on this one. */
        send_head(r,
                  "302 Found\r\nLocation: %s/" MOCK_ID "/store/%s/%s\r\nContent-Length: 0\r\n"
                  "X-Repo-Commit: %s\r\nX-Linked-Etag: \"%s\"\r\nETag: \"other\"\r\n%s: %zu",
                  is_weights ? behaviour->store_url : "", commit, r->file, commit, etag,
                  is_weights ? "X-Linked-Size" : "X-Other", nbytes);
    else if (r->is_head && behaviour->hides_size)
        send_head(r, "200 OK\r\nX-Repo-Commit: %s\r\nETag: \"%s\"", commit, etag);
    else if (r->is_head)
        send_head(r, "200 OK\r\nx-repo-commit: %s\r\netag: W/\"%s\"\r\ncontent-length: %zu", commit,
                  etag, behaviour->announced_nbytes ? behaviour->announced_nbytes : nbytes);
    else
        send_file(hub, r, commit, nbytes);
}

static void serve(mock_hub *hub, int socket)
{
    char text[4096] = "";
    for (size_t length = 0; !strstr(text, "\r\n\r\n");) {
        const ssize_t moved = recv(socket, text + length, sizeof text - 1 - length, 0);
        if (moved <= 0)
            return;
        length += (size_t)moved;
    }
    request r = {.socket = socket, .is_head = cz_starts_with(text, "HEAD")};
    const char *range = strstr(text, "Range: bytes=");
    r.range_start = range ? strtoul(range + strlen("Range: bytes="), NULL, 10) : 0;
    hub->n_heads += r.is_head;
    hub->n_gets += !r.is_head;
    hub->n_with_token += strstr(text, "Authorization: Bearer hf_test\r\n") != NULL;
    hub->n_with_login += strstr(text, "Authorization: Basic bWU6czNjckB0\r\n") != NULL;

    if (hub->behaviour.n_refusals > 0 && !(r.is_head && hub->behaviour.refuses_only_gets)) {
        hub->behaviour.n_refusals--;
        send_head(&r, "%s", hub->behaviour.refusal);
    } else if (sscanf(text, "%*s /" MOCK_ID "/%15[^/]/%63[^/]/%127s", r.route, r.revision,
                      r.file) == 3) {
        answer(hub, &r);
    } else {
        send_head(&r, "401 Unauthorized\r\nX-Error-Code: RepoNotFound");
    }
}

static void *run(void *context)
{
    mock_hub *hub = context;
    for (int socket; (socket = accept(hub->listener, NULL, NULL)) >= 0; close(socket))
        serve(hub, socket);
    return NULL;
}

void mock_hub_start(mock_hub *hub)
{
    *hub = (mock_hub){.behaviour.main_commit = MOCK_OLD_COMMIT};
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t address_nbytes = sizeof address;
    hub->listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(hub->listener, (struct sockaddr *)&address, address_nbytes) != 0 ||
        listen(hub->listener, 16) != 0 ||
        getsockname(hub->listener, (struct sockaddr *)&address, &address_nbytes) != 0 ||
        pthread_create(&hub->thread, NULL, run, hub) != 0)
        test_fail("cannot start a server on 127.0.0.1");
    snprintf(hub->url, sizeof hub->url, "http://127.0.0.1:%d", ntohs(address.sin_port));
}

void mock_hub_stop(mock_hub *hub)
{
    if (hub->listener < 0)
        return;
    shutdown(hub->listener, SHUT_RDWR);
    pthread_join(hub->thread, NULL);
    close(hub->listener);
    hub->listener = -1;
}
