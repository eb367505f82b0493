/* The files in a tag's folder, and what their names tell. */
#ifndef CZ_CKPT_FORMATS_DEEPSPEED_LISTING_H
#define CZ_CKPT_FORMATS_DEEPSPEED_LISTING_H

#include "core/folders.h"

#define CZ_DS_MAX_RANKS ((size_t)1 << 16)

typedef enum cz_ds_file_kind {
    CZ_DS_MODEL_FILE,
    CZ_DS_OPTIMIZER_FILE,
    CZ_DS_N_FILE_KINDS,
} cz_ds_file_kind;

/* "[bf16_][zero_pp_rank_R_]mp_rank_M_{model,optim}_states" */
typedef struct cz_ds_name {
    cz_ds_file_kind kind;
    bool is_bf16;
    bool has_rank;
    size_t rank;
    size_t mp_rank;
} cz_ds_name;

/* False unless the text is such a name followed by `suffix`. */
bool cz_ds_parse_name(const char *text, const char *suffix, cz_ds_name *out);

typedef struct cz_ds_listing {
    size_t n_ranks[CZ_DS_N_FILE_KINDS]; /* One past the highest rank that has a file. */
    bool is_bf16;                       /* The optimizer's files have that prefix. */
    bool model_has_ranks;               /* As in stage 3. */
} cz_ds_listing;

/* Refuses the layouts that show in the names. */
cz_status cz_ds_list(const cz_fs *fs, const char *dir, cz_ds_listing *out, cz_error *err);

/* Leaves a file's path in `*out`, to be freed by the caller. */
cz_status cz_ds_path(const char *dir, const cz_ds_listing *listing, cz_ds_file_kind kind,
                     size_t rank, char **out, cz_error *err);

typedef enum cz_ds_foreign {
    CZ_DS_EXPERTS,
    CZ_DS_PIPELINE,
    CZ_DS_TENSOR_PARALLEL,
    CZ_DS_MICS,
    CZ_DS_NVME,
    CZ_DS_QUANTIZED,
    CZ_DS_UNIVERSAL,
} cz_ds_foreign;

/* Fails for a layout that czero does not read. `sign` is the file or the key that shows it. */
cz_status cz_ds_refuse(const char *dir, cz_ds_foreign layout, const char *sign, cz_error *err);

#endif
