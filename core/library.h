/* Shared libraries that are loaded at run time, so that only those who use them need them. */
#ifndef CZ_CORE_LIBRARY_H
#define CZ_CORE_LIBRARY_H

#include <pthread.h>
#include <stdbool.h>

#include "core/error.h"

typedef struct cz_symbol {
    const char *name;
    void *pointer; /* The address of the pointer that is to point to it. */
} cz_symbol;

/* Sets the pointers of all the symbols that dlopen()'s `library` has. Returns the name of one that
 * it lacks, or NULL. */
const char *cz_library_bind(void *library, const cz_symbol *symbols, size_t count);

/* The file that `library` was loaded from. */
const char *cz_library_path(void *library);

typedef struct cz_once {
    pthread_mutex_t mutex;
    bool has_succeeded;
} cz_once;

#define CZ_ONCE_INIT                                                                               \
    {                                                                                              \
        .mutex = PTHREAD_MUTEX_INITIALIZER                                                         \
    }

/* Calls `load`, from one thread at a time, unless it has succeeded before. */
cz_status cz_run_once(cz_once *once, cz_status (*load)(cz_error *), cz_error *err);

#endif
