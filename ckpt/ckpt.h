/* A checkpoint of either format. Its reader fills this in. */
#ifndef CZ_CKPT_CKPT_H
#define CZ_CKPT_CKPT_H

#include <czero/ckpt.h>

#include "ckpt/table/table.h"
#include "core/text.h"

#define CZ_TRAINER_STATE "trainer_state.json"

typedef enum cz_ckpt_format {
    CZ_CKPT_NATIVE,
    CZ_CKPT_DEEPSPEED,
} cz_ckpt_format;

/* What a resumed engine goes on from, besides its tensors. */
typedef struct cz_run_state {
    uint64_t run_id; /* 0 if the format has none. */
    uint64_t n_steps;
    uint64_t n_skipped;
    uint64_t n_updates; /* The schedule's position. */
    cz_dtype weight_dtype;
    double loss_scale;
    uint64_t n_clean_steps;
    uint64_t hysteresis;
    bool froze_trained; /* A tensor has trained and then been frozen, so no base has its values. */
} cz_run_state;

typedef struct cz_ckpt_options {
    bool skip_moments; /* Leave them out of the table, of which they are two thirds. */
    /* Take DeepSpeed's files for one save though they differ in what one save's rarely do. */
    bool allow_mismatch;
    bool allow_unreadable; /* A tensor of a type that czero lacks is missing, and no failure. */
    bool names_last_good;  /* If it is damaged: see cz_ckpt_name_last_good(). */
} cz_ckpt_options;

struct cz_ckpt {
    /* Set before the reader is called. */
    const cz_fs *fs;
    cz_ckpt_options options;
    cz_ckpt_format format;
    char *dir;     /* The tag's folder. */
    bool is_named; /* The caller chose this tag, rather than whichever is the newest. */
    /* Where the model's config and the like would be: `dir` itself for czero's checkpoints, and for
     * DeepSpeed's the folder that holds the tag, such as the Trainer's checkpoint-500. */
    char *files_dir;
    /* NULL, or the Trainer's folder that holds the tag, such as checkpoint-500. */
    char *trainer_dir;
    /* cz_ckpt_name_last_good(), for the engine, which so links without the readers. */
    void (*name_last_good)(const cz_ckpt *ckpt, cz_status status, cz_error *err);

    /* Its source's context holds whatever else the reader keeps. A trainable tensor has moments
     * under its first name, unless the checkpoint holds none, or not Adam's. */
    cz_table *table;
    cz_names missing; /* All names of the tensors that the files mention but hold no values of. */
    /* For each missing name, the first name of its tensor, which shows ties. */
    cz_names missing_firsts;
    /* NULL, or for each missing name, the CRC-32 of its values in `run.weight_dtype`. */
    uint32_t *missing_checksums;
    /* NULL, or a static text on why more may be missing that the files do not even name. */
    const char *doubt;
    bool names_all; /* The table and `missing` are known to have every name of the model. */
    int stage;
    size_t n_ranks;
    size_t n_pipeline_stages; /* 0 unless the format is czero's. */
    cz_run_state run;
    uint64_t save_id;           /* 0 if the format has none. */
    const char *user_state;     /* NULL if there is none. */
    const struct cJSON *config; /* The resolved config, or NULL. */
    /* The files in `files_dir` that the checkpoint has checksums of. Only czero's has any. */
    const struct cz_manifest_file *files;
    size_t n_files;
    cz_string attachment; /* The attachment that was read last. */
    char writer[48];      /* "czero", "DeepSpeed 0.14.5" */
};

/* cz_ckpt_open() on any file system, without options and with them. */
cz_status cz_ckpt_open_on(const cz_fs *fs, const char *dir, const char *tag, cz_ckpt **out,
                          cz_error *err);
cz_status cz_ckpt_open_with(const cz_fs *fs, const char *dir, const char *tag,
                            const cz_ckpt_options *options, cz_ckpt **out, cz_error *err);

/* After a failure to read one of czero's tags, adds the newest whole tag of its run to the message.
 * It reads that tag to the end, so leave it to one rank. */
void cz_ckpt_name_last_good(const cz_ckpt *ckpt, cz_status status, cz_error *err);

#endif
