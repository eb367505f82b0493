/* The input is a tag's manifest, whose checksum is mended so that the reader gets past it. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/formats/native/manifest.h"
#include "core/dtype.h"
#include "core/folders.h"
#include "tests/fuzz/fuzz.h"

static void mend_trailer(uint8_t *data, size_t nbytes)
{
    char trailer[32];
    const size_t length = (size_t)snprintf(trailer, sizeof trailer, CZ_MANIFEST_TRAILER, 0U);
    if (nbytes < length)
        return;
    snprintf(trailer, sizeof trailer, CZ_MANIFEST_TRAILER, cz_crc32(0, data, nbytes - length));
    memcpy(data + nbytes - length, trailer, length);
}

/* What cz_manifest_read() promises, and the reader of shards relies on. */
static void check_promises(const cz_manifest *manifest)
{
    for (size_t i = 0; i < manifest->n_flats; i++) {
        const cz_manifest_flat *flat = &manifest->flats[i];
        fuzz_require(flat->pipeline_stage < manifest->n_stages);
        const cz_shard_layout *layout = cz_stage_layout(manifest, flat->kind, flat->pipeline_stage);
        fuzz_require(flat->shard_offset + flat->shard_numel <= layout->numel);
        fuzz_require(layout->numel <= layout->file_nbytes / cz_dtype_nbytes(layout->dtype));
    }
    for (size_t i = 0; i < manifest->n_tensors; i++) {
        const cz_manifest_tensor *tensor = &manifest->tensors[i];
        fuzz_require(tensor->flat < manifest->n_flats && cz_shape_is_valid(&tensor->shape));
        const size_t end = tensor->offset + cz_shape_numel(&tensor->shape);
        fuzz_require(cz_divide_up(end, cz_stage_n_ranks(manifest)) <=
                     manifest->flats[tensor->flat].shard_numel);
    }
    for (size_t i = 0; i < manifest->n_ties; i++)
        fuzz_require(manifest->ties[i].tensor < manifest->n_tensors);
    for (size_t i = 0; i < manifest->n_files; i++)
        fuzz_require(cz_is_plain_name(manifest->files[i].name));
}

/* The tag's folder has no `latest`, and every other file in it holds the input too. */
static int stat_in_tag(void *context, const char *path, cz_path_info *info)
{
    *info = (cz_path_info){CZ_PATH_FILE, ((const fuzz_input *)context)->nbytes};
    return strcmp(path, FUZZ_PATH "/latest") == 0 ? ENOENT : 0;
}

static void use_table(cz_table *table)
{
    cz_error err;
    cz_audit audit = {0};
    for (size_t i = 0; i < cz_table_n_entries(table); i++) {
        const cz_entry *entry = cz_table_entry(table, i);
        const size_t numel = cz_shape_numel(&entry->shape);
        float last;
        if (numel > 0)
            fuzz_succeeded(cz_table_read(table, entry, numel - 1, 1, CZ_FP32, &last, &err), &err);
    }
    fuzz_require(cz_table_verify(table, &audit, &err) == CZ_OK);
    cz_names_clear(&audit.faults);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t nbytes)
{
    uint8_t *mended = malloc(nbytes + 1);
    if (!mended)
        return 0;
    memcpy(mended, data, nbytes);
    mend_trailer(mended, nbytes);
    fuzz_input input = {.data = mended, .nbytes = nbytes};
    cz_fs fs = fuzz_fs(&input);
    fs.stat = stat_in_tag;

    cz_error err;
    cz_manifest manifest = {0};
    cz_ckpt *ckpt = NULL;
    if (fuzz_succeeded(cz_manifest_read(&fs, FUZZ_PATH, &manifest, &err), &err)) {
        check_promises(&manifest);
        if (fuzz_succeeded(cz_ckpt_open_on(&fs, FUZZ_PATH, NULL, &ckpt, &err), &err))
            use_table(ckpt->table);
    }
    cz_ckpt_close(ckpt);
    cz_manifest_clear(&manifest);
    fuzz_require(input.n_open == 0);
    free(mended);
    return 0;
}
