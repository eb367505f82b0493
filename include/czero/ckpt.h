/* Reading checkpoints. An engine writes them: see cz_engine_save(). */
#ifndef CZERO_CKPT_H
#define CZERO_CKPT_H

#include <czero/table.h>

typedef struct cz_ckpt cz_ckpt;

/* A file that a save puts into its tag, such as the model's config. */
typedef struct cz_attachment {
    const char *name;
    const void *data;
    size_t nbytes;
} cz_attachment;

/* Opens a checkpoint, czero's or DeepSpeed's. `dir` is one tag's folder, or a run's folder, in
 * which a NULL `tag` means the newest committed one. Not collective. CZ_ERR_NOT_FOUND if there is
 * no such checkpoint. If one of czero's is damaged, the error names the run's last good tag, which
 * takes a read of all of that. */
CZ_API cz_status cz_ckpt_open(const char *dir, const char *tag, cz_ckpt **out, cz_error *err);
CZ_API void cz_ckpt_close(cz_ckpt *ckpt);

/* What these return belongs to the checkpoint. */

/* Every weight that it holds, at its full precision, frozen and tied ones too, and the moments.
 * DeepSpeed's may lack some: cz_ckpt_weights() names those. In czero's, each read is checked
 * against the stored checksums. DeepSpeed's checksums cover whole storages, so an export, a
 * resume and cz_table_read_whole() check them, and cz_table_read() does not. */
CZ_API cz_table *cz_ckpt_table(cz_ckpt *ckpt);
/* The tag's folder, which in czero's also holds the save's attachments. */
CZ_API const char *cz_ckpt_dir(const cz_ckpt *ckpt);
/* The save's `user_state`, or "". */
CZ_API const char *cz_ckpt_user_state(const cz_ckpt *ckpt);
/* The steps taken before the save, skipped ones included. */
CZ_API uint64_t cz_ckpt_step(const cz_ckpt *ckpt);

/* Reads and checks one of the save's attachments, which then belongs to the checkpoint until the
 * next such call. CZ_ERR_NOT_FOUND if there is none of that name. */
CZ_API cz_status cz_ckpt_attachment(cz_ckpt *ckpt, const char *name, cz_attachment *out,
                                    cz_error *err);

typedef struct cz_weights_options {
    size_t size;
    const char *base;         /* A model's folder or file, for whatever the checkpoint lacks. */
    const char *strip_prefix; /* Dropped from the names that start with it. */
    bool exclude_frozen;
    bool allow_missing; /* Leave out what has no values, rather than fail. */
    bool merge_lora;    /* Merge the adapter into the checkpoint's base, or else `base`. */
    bool as_state_dict; /* Give the state dict, under its own names, even if there is an adapter. */
    /* Optional. Is told what the user should know, such as which step was the best. */
    void (*warn)(void *context, const char *message);
    void *context;
} cz_weights_options;

#define CZ_WEIGHTS_OPTIONS_INIT                                                                    \
    {                                                                                              \
        .size = sizeof(cz_weights_options)                                                         \
    }

/* The weights that zero_to_fp32 would write: the model's state dict, or PEFT's adapter if the
 * checkpoint has an adapter_config.json. The caller closes `*out`, before the checkpoint. `options`
 * may be NULL. */
CZ_API cz_status cz_ckpt_weights(cz_ckpt *ckpt, const cz_weights_options *options, cz_table **out,
                                 cz_error *err);

#endif
