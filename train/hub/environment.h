/* The settings that huggingface_hub takes from the environment. */
#ifndef CZ_TRAIN_HUB_ENVIRONMENT_H
#define CZ_TRAIN_HUB_ENVIRONMENT_H

#include "core/error.h"

typedef struct cz_hub_environment {
    char *cache_folder;
    char *endpoint; /* Starts with http:// or https://, and has no login and no final slash. */
    char *login;    /* The USER:PASSWORD of HF_ENDPOINT, still escaped, or NULL. Never shown. */
    char *profile;  /* The login that HF_PROFILE chooses the token from, or NULL. */
    char *token;    /* NULL if there is none. */
    char *ca_file;  /* These two are NULL for the system's certificates. */
    char *ca_folder;
    bool offline;
    long answer_seconds; /* How long a question about a file may take. */
    long stall_seconds;  /* How long a download may stand still. */
} cz_hub_environment;

/* Fills a zeroed struct. Clear it also after a failure. */
cz_status cz_hub_environment_read(cz_hub_environment *environment, cz_error *err);
void cz_hub_environment_clear(cz_hub_environment *environment);

/* Leaves the path that `variable` has in `*out`, or else that of `name` within HF_HOME. The caller
 * frees it. */
cz_status cz_hub_locate(const char *variable, const char *name, char **out, cz_error *err);

#endif
