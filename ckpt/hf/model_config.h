/* The config.json that goes beside exported weights. */
#ifndef CZ_CKPT_HF_MODEL_CONFIG_H
#define CZ_CKPT_HF_MODEL_CONFIG_H

#include "core/fs.h"
#include "core/json.h"
#include "core/numbers.h"
#include "core/text.h"

#define CZ_MODEL_CONFIG_FILE "config.json"
#define CZ_GENERATION_CONFIG_FILE "generation_config.json"
#define CZ_WEIGHTS_KEY "transformers_weights"
#define CZ_MAX_CONFIG_NBYTES (16 * CZ_MIB)

/* Reads a folder's JSON file that Python wrote. `*out` is NULL if there is no such file. */
cz_status cz_model_json_load(const cz_fs *fs, const char *dir, const char *name, cJSON **out,
                             cz_error *err);

/* That of the model, or else of its text part. 0 if the config, which may be NULL, has none. */
size_t cz_config_vocab_size(const cJSON *config);

/* A member of a config. Its key needs no escapes. */
typedef struct cz_config_member {
    const char *key;
    const char *json; /* Its value. NULL removes it. */
} cz_config_member;

/* Appends the UTF-8 text of a JSON object that Python wrote, with these members at its end in place
 * of those that it had. Every other value keeps its text: 1.0 stays a float. `path` is for
 * messages. */
cz_status cz_config_set_members(const char *text, const char *path, const cz_config_member *members,
                                size_t n_members, cz_string *out, cz_error *err);

typedef struct cz_config_changes {
    /* For `dtype` and `torch_dtype`, since transformers obeys those and not the weights' file. */
    cz_dtype dtype;
    bool unties_embeddings;
    size_t vocab_size; /* 0 keeps it. */
} cz_config_changes;

/* The same for a Hugging Face config.json, with these changes, also in its `text_config`. It no
 * longer names a file of weights. */
cz_status cz_model_config_edit(const char *text, const char *path, const cz_config_changes *changes,
                               cz_string *out, cz_error *err);

/* Writes it to `path`, with only the type changed. */
cz_status cz_model_config_write(const cz_fs *fs, const char *text, const char *path, cz_dtype dtype,
                                cz_error *err);

/* "float32", "bfloat16", ... for a floating-point type. */
const char *cz_model_config_dtype_name(cz_dtype dtype);

#endif
