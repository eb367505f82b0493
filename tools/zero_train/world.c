#include "tools/zero_train/world.h"

#include <czero/mpi.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "core/comm/launcher.h"
#include "core/folders.h"
#include "core/library.h"
#include "core/numbers.h"
#include "core/own_files.h"

#define OPEN_MPI "libmpi.so.40" /* Versions 3, 4 and 5 share this ABI. */

/* 0 if there is none. */
static long parent_of(long pid)
{
    char line[256];
    long parent = 0;
    snprintf(line, sizeof line, "/proc/%ld/status", pid);
    FILE *file = fopen(line, "re");
    if (!file)
        return 0;
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, "PPid:", strlen("PPid:")) == 0)
            parent = strtol(line + strlen("PPid:"), NULL, 10);
    }
    fclose(file);
    return parent;
}

/* Finds the program of Open MPI that started this rank, perhaps through scripts. */
static bool find_launcher(char program[PATH_MAX])
{
    static const char *const names[] = {"mpirun", "orted", "orterun", "prte", "prted", "prterun"};
    for (long pid = getppid(); pid > 0; pid = parent_of(pid)) {
        char link[64];
        snprintf(link, sizeof link, "/proc/%ld/exe", pid);
        if (!realpath(link, program))
            continue;
        for (size_t i = 0; i < CZ_LENGTH(names); i++) {
            if (strcmp(cz_base_name(program), names[i]) == 0)
                return true;
        }
    }
    return false;
}

/* A launcher works only with its own library, which the dynamic loader may not find, or not first,
 * as in a Conda environment. Once it is loaded, a libczero_mpi for Open MPI gets it. */
static void load_library_of_launcher(void)
{
    static const char *const folders[] = {"lib", "lib64"};
    char program[PATH_MAX];
    if (!find_launcher(program))
        return;
    for (size_t i = 0; i < CZ_LENGTH(folders); i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%.*s../%s/" OPEN_MPI, (int)(cz_base_name(program) - program),
                 program, folders[i]);
        if (dlopen(path, RTLD_LAZY | RTLD_LOCAL))
            return;
    }
}

/* libczero_mpi calls the functions that this program exports, in place of libczero's. */
cz_status cz_join_world(cz_comm **out, cz_error *err)
{
    if (!cz_has_launcher())
        return cz_comm_create(&(cz_transport)CZ_TRANSPORT_INIT, out, err);
    load_library_of_launcher();

    char found[PATH_MAX];
    __typeof__(cz_comm_create_world) *create;
    void *library = dlopen(cz_find_own_library(CZ_MPI_LIBRARY, found), RTLD_NOW | RTLD_GLOBAL);
    if (!library || cz_library_bind(library, &(cz_symbol){"cz_comm_create_world", &create}, 1))
        return cz_fail(err, CZ_ERR_NOT_FOUND,
                       "several ranks need MPI: %s; " CZ_HOW_TO_GET_MPI
                       ", or put its lib folder on LD_LIBRARY_PATH",
                       dlerror());
    return create(out, err);
}
