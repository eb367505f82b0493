/* Which names in a tag's folder are the tag's own, and which the user has put there. */
#ifndef CZ_CKPT_FORMATS_NATIVE_BELONGINGS_H
#define CZ_CKPT_FORMATS_NATIVE_BELONGINGS_H

#include "ckpt/formats/native/manifest.h"
#include "core/folders.h"

/* An empty file that stands for a tag that was removed from among the user's files. A new tag may
 * take such a folder. */
#define CZ_VACATED_NAME ".czero-vacated"

bool cz_manifest_owns(const cz_manifest *manifest, const char *name);

/* Fails if replacing the tag's folder `old` by `successor` would cost a file of the user's. */
cz_status cz_belongings_check(const cz_fs *fs, const char *old, const char *successor,
                              cz_error *err);

/* Moves the user's files from `old`, if it exists, to `successor`, durably. */
cz_status cz_belongings_move(const cz_fs *fs, const char *old, const char *successor,
                             cz_error *err);

#endif
