/* manifest.json: what a checkpoint holds and where. docs/checkpoints.md gives the format.
 * It lists flat parameters (under the key "spans"), not each rank's pieces, so it does not grow
 * with ranks times tensors. */
#ifndef CZ_CKPT_FORMATS_NATIVE_MANIFEST_H
#define CZ_CKPT_FORMATS_NATIVE_MANIFEST_H

#include "ckpt/ckpt.h"
#include "ckpt/formats/native/shard.h"
#include "core/name_map.h"

#define CZ_FORMAT_VERSION 1
#define CZ_MANIFEST_NAME "manifest.json"
#define CZ_BUFFERS_NAME "buffers.safetensors"

/* Tensors laid end to end, and cut into one equal shard for each rank of a pipeline stage. */
typedef struct cz_manifest_flat {
    cz_shard_kind kind;
    size_t unit;
    size_t pipeline_stage;
    size_t shard_numel;
    size_t shard_offset; /* Where a rank's shard starts in its datasets. */
} cz_manifest_flat;

typedef struct cz_manifest_tensor {
    const char *name;
    cz_shape shape;
    size_t flat;
    size_t offset; /* Within the flat parameter. */
    /* These two are 0 for a frozen tensor. */
    size_t group;
    uint64_t n_updates;
} cz_manifest_tensor;

typedef struct cz_manifest_tie {
    const char *name;
    size_t tensor;
} cz_manifest_tie;

/* A name of a frozen tensor that was saved without its values, and so lies in no flat parameter. */
typedef struct cz_manifest_left_out {
    const char *name;
    const char *first_name;
    uint32_t checksum; /* The CRC-32 of its values in the weights' type. */
} cz_manifest_left_out;

typedef struct cz_manifest_group {
    double rate_factor;
    double decay_factor;
} cz_manifest_group;

/* A file of the tag other than the shard files and the manifest. */
typedef struct cz_manifest_file {
    const char *name;
    size_t nbytes;
    uint32_t crc;
} cz_manifest_file;

/* It owns its arrays. The strings are borrowed: from `texts`, if the manifest was read. */
typedef struct cz_manifest {
    cz_run_state run;
    uint64_t save_id;
    const char *tag;   /* The name it was saved under, which tells it from a copy. Or NULL. */
    uint64_t sequence; /* Grows with each commit of the run. */
    size_t n_ranks;
    size_t n_stages; /* Of the pipeline. It divides the ranks. */
    int zero_stage;  /* For people: the format is the same in all. */

    cz_manifest_group *groups;
    size_t n_groups;
    cz_manifest_flat *flats;
    size_t n_flats;
    cz_manifest_tensor *tensors; /* In the order of the flat parameters. */
    size_t n_tensors;
    cz_manifest_tie *ties;
    size_t n_ties;
    cz_manifest_left_out *left_out;
    size_t n_left_out;
    cz_manifest_file *files;
    size_t n_files;

    cz_shard_layout *layouts;              /* [n_stages][CZ_N_SHARD_KINDS] */
    uint32_t *checksums[CZ_N_SHARD_KINDS]; /* [n_ranks] */

    const char *config; /* A JSON object. It is read back into `read_config`. */
    const char *user_state;

    /* Only in a manifest that was read. */
    cz_names texts;
    struct cJSON *read_config;

    /* Only while it is read. */
    struct cJSON *tree;
    cz_name_map by_name; /* Tensors, by their first names. */
} cz_manifest;

static inline size_t cz_stage_n_ranks(const cz_manifest *manifest)
{
    return manifest->n_ranks / manifest->n_stages;
}

static inline cz_shard_layout *cz_stage_layout(const cz_manifest *manifest, cz_shard_kind kind,
                                               size_t stage)
{
    return &manifest->layouts[stage * CZ_N_SHARD_KINDS + kind];
}

static inline cz_shard_layout *cz_rank_layout(const cz_manifest *manifest, cz_shard_kind kind,
                                              size_t rank)
{
    return cz_stage_layout(manifest, kind, rank / cz_stage_n_ranks(manifest));
}

void cz_manifest_clear(cz_manifest *manifest);

/* Writes the manifest of the tag in `dir`, durably. */
cz_status cz_manifest_write(const cz_fs *fs, const char *dir, const cz_manifest *manifest,
                            cz_error *err);

/* Reads it into a zeroed manifest, which must be cleared also after a failure. On CZ_OK, every
 * index is in range, and every tensor lies inside its flat parameter, and every flat parameter
 * inside the shard files. */
cz_status cz_manifest_read(const cz_fs *fs, const char *dir, cz_manifest *out, cz_error *err);

/* The file ends with this text, whose number is the CRC-32 of all the bytes before it. */
#define CZ_MANIFEST_TRAILER "\"crc32\": \"%08x\"\n}\n"

#endif
