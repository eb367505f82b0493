/* Which of a run's tags may go. One rank calls this. */
#ifndef CZ_CKPT_FORMATS_NATIVE_PRUNE_H
#define CZ_CKPT_FORMATS_NATIVE_PRUNE_H

#include "ckpt/formats/native/manifest.h"
#include "ckpt/formats/native/tags.h"

typedef struct cz_pruning {
    uint64_t run_id;
    const char *latest_tag;
    size_t keep;
    uint64_t pinned_id;     /* A save that stays, or 0. */
    const char *pinned_tag; /* Likewise, or NULL. */
} cz_pruning;

/* Whether the user has made one of the `tags` of `dir` theirs: it is a copy, was renamed or moved
 * away, or a link in `dir` leads to it. */
bool cz_tag_is_kept(const char *dir, const cz_tags *tags, const cz_tag *tag,
                    const cz_manifest *manifest);

/* Removes the own files of one of the `tags`, unless it is kept, and leaves its name free for
 * another run's. */
cz_status cz_tag_vacate(const cz_fs *fs, const char *dir, const cz_tags *tags, const cz_tag *tag,
                        cz_error *err);

/* Removes the oldest tags of one run until `keep` are left, `latest_tag` among them. These stay and
 * do not count: the pinned and the kept ones. Of a tag that holds other files, only its own go. */
cz_status cz_tags_prune(const cz_fs *fs, const char *dir, const cz_pruning *pruning, cz_error *err);

#endif
