/* Where the parts of czero that are loaded at run time were installed. */
#ifndef CZ_CORE_OWN_FILES_H
#define CZ_CORE_OWN_FILES_H

#include <limits.h>

/* Looks for the library `name` beside libczero, and in the library folder beside the program.
 * Returns `found`, filled in, or else `name`, which leaves it to the dynamic loader's search. */
const char *cz_find_own_library(const char *name, char found[PATH_MAX]);

#endif
