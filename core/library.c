#include "core/library.h"

#include <dlfcn.h>
#include <link.h>
#include <string.h>

const char *cz_library_bind(void *library, const cz_symbol *symbols, size_t count)
{
    const char *missing = NULL;
    for (size_t i = 0; i < count; i++) {
        void *address = dlsym(library, symbols[i].name);
        memcpy(symbols[i].pointer, &address, sizeof address);
        if (!address)
            missing = symbols[i].name;
    }
    return missing;
}

const char *cz_library_path(void *library)
{
    const struct link_map *map = NULL;
    return dlinfo(library, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : "the library";
}

cz_status cz_run_once(cz_once *once, cz_status (*load)(cz_error *), cz_error *err)
{
    pthread_mutex_lock(&once->mutex);
    const cz_status status = once->has_succeeded ? CZ_OK : load(err);
    once->has_succeeded = status == CZ_OK;
    pthread_mutex_unlock(&once->mutex);
    return status;
}
