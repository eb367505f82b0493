/* The files of a tag besides its shard files: the caller's own, and the buffers. */
#ifndef CZ_CKPT_FORMATS_NATIVE_ATTACHMENTS_H
#define CZ_CKPT_FORMATS_NATIVE_ATTACHMENTS_H

#include <czero/ckpt.h>

#include "ckpt/formats/native/manifest.h"

/* Writes them into the draft folder `dir`, and lists them in the manifest, which borrows their
 * names. `buffers` may be NULL. */
cz_status cz_attachments_write(const cz_fs *fs, const char *dir, const cz_attachment *attachments,
                               size_t n_attachments, cz_table *buffers, cz_manifest *manifest,
                               cz_error *err);

/* Checks one of them against the size and checksum in the manifest. */
cz_status cz_attachment_verify(const cz_fs *fs, const char *dir, const cz_manifest_file *file,
                               cz_error *err);

#endif
