/* A small model hub on 127.0.0.1, served by a thread of the test. It has one model, MOCK_ID. */
#ifndef CZ_TESTS_TRAIN_HUB_MOCK_HUB_H
#define CZ_TESTS_TRAIN_HUB_MOCK_HUB_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#define MOCK_ID "acme/tiny"
#define MOCK_OLD_COMMIT "1111111111111111111111111111111111111111"
#define MOCK_NEW_COMMIT "2222222222222222222222222222222222222222"

/* Every file with "missing" in its name is missing, and all others exist. model.safetensors has
 * this size; the rest are short. */
#define MOCK_WEIGHTS_NBYTES 1500000

/* The byte at `offset` of every file of a commit. */
char mock_byte(const char *commit, size_t offset);

/* A test changes these between requests. */
typedef struct mock_behaviour {
    const char *main_commit;
    const char *store_url;  /* If set, files are redirected there as the real hub does it. */
    const char *etag;       /* Replaces that of every file. */
    const char *refusal;    /* A status and headers, such as "503 Busy". */
    size_t n_refusals;      /* How many requests get it. */
    size_t n_cut_downloads; /* How many stop after a third of the file. */
    bool stalls;            /* A download that is cut stays open and silent. */
    bool ignores_ranges;
    bool sends_too_much;
    size_t n_damaged_downloads; /* How many have the right size and the wrong bytes. */
    size_t announced_nbytes;    /* If set, HEAD gives this size. */
    bool hides_size;            /* HEAD gives none. */
    bool refuses_only_gets;
    bool is_mirror; /* A missing file gets a 404 with no headers. */
} mock_behaviour;

typedef struct mock_hub {
    mock_behaviour behaviour;
    char url[32];
    atomic_size_t n_heads;
    atomic_size_t n_gets;
    atomic_size_t n_with_token; /* Requests that bear the token "hf_test". */
    atomic_size_t n_with_login; /* Those of the user "me" with the password "s3cr@t". */
    atomic_size_t last_range_start;
    int listener;
    pthread_t thread;
} mock_hub;

void mock_hub_start(mock_hub *hub);
/* From then on its port refuses connections. Stopping twice is fine. */
void mock_hub_stop(mock_hub *hub);

#endif
