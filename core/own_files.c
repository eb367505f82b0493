#include "core/own_files.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/folders.h"
#include "core/numbers.h"

const char *cz_find_own_library(const char *name, char found[PATH_MAX])
{
    static const char *const places[] = {".", "../lib", ("../" CZ_INSTALL_LIBDIR)};
    static const char anchor = 0;
    char owners[2][PATH_MAX];
    Dl_info info;
    if (!dladdr(&anchor, &info) || !info.dli_fname || !realpath(info.dli_fname, owners[0]))
        owners[0][0] = '\0';
    if (!realpath("/proc/self/exe", owners[1]))
        owners[1][0] = '\0';
    for (size_t i = 0; i < CZ_LENGTH(owners) * CZ_LENGTH(places); i++) {
        const char *owner = owners[i / CZ_LENGTH(places)];
        snprintf(found, PATH_MAX, "%.*s%s/%s", (int)(cz_base_name(owner) - owner), owner,
                 places[i % CZ_LENGTH(places)], name);
        if (owner[0] && cz_is_file(cz_system_fs(), found))
            return found;
    }
    return name;
}
