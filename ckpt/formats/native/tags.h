/* A run's folder: its tags, the file `latest`, and the order of renames that keeps some whole tag
 * on the disk at every moment. One rank calls these. */
#ifndef CZ_CKPT_FORMATS_NATIVE_TAGS_H
#define CZ_CKPT_FORMATS_NATIVE_TAGS_H

#include "core/error.h"
#include "core/fs.h"
#include "core/text.h"

#define CZ_LATEST_NAME "latest"

/* The name of a save after that many steps, unless it is given another. */
cz_label cz_step_tag(uint64_t step);

/* Where the tag is, or would be: while it is saved again, the old one has a hidden name. Refuses a
 * name that cannot be a tag's. The caller frees `*out`. */
cz_status cz_tag_path(const cz_fs *fs, const char *dir, const char *tag, char **out, cz_error *err);

/* The hidden folder in which a tag is written. The caller frees `*out`. */
cz_status cz_tag_draft_path(const char *dir, const char *tag, char **out, cz_error *err);

/* Fails if the tag's name is taken by something other than a checkpoint or an empty folder. */
cz_status cz_tag_check_free(const cz_fs *fs, const char *dir, const char *tag, cz_error *err);

/* Removes what dead saves of any tag left in the folder, as far as it can. No save may be under way
 * there. */
void cz_tags_sweep(const cz_fs *fs, const char *dir);

/* Checks that the tag may be written, sweeps the folder, and makes the tag's draft folder. */
cz_status cz_tag_begin(const cz_fs *fs, const char *dir, const char *tag, cz_error *err);

/* Moves the draft, whose files and names are synced, into place, and points `latest` at it.
 * After a failure `latest` is as it was, and the draft is the caller's to remove. */
cz_status cz_tag_commit(const cz_fs *fs, const char *dir, const char *tag, cz_error *err);

typedef struct cz_tag {
    char *name;
    uint64_t run_id;
    uint64_t save_id;
    uint64_t sequence;
} cz_tag;

typedef struct cz_tags {
    cz_tag *tags;
    size_t count;
} cz_tags;

/* The folders in `dir` that have a sound manifest, last commit first. Clear the list also after a
 * failure. */
cz_status cz_tags_list(const cz_fs *fs, const char *dir, cz_tags *out, cz_error *err);
void cz_tags_clear(cz_tags *tags);

/* Call it before a tag loses any file: syncs `dir`, and finishes a replacement of the tag. */
cz_status cz_tag_settle(const cz_fs *fs, const char *dir, const char *tag, cz_error *err);
/* Removes a settled tag's folder with all in it, so that no part is ever left under its name. */
cz_status cz_tag_remove(const cz_fs *fs, const char *dir, const char *tag, cz_error *err);

#endif
