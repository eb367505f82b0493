/* What a model's folder holds besides its weights: configs, tokenizer and chat templates. */
#ifndef CZ_CKPT_HF_FOLDER_MODEL_FILES_H
#define CZ_CKPT_HF_FOLDER_MODEL_FILES_H

#include "ckpt/hf/assemble.h"
#include "ckpt/hf/model_config.h"

#define CZ_TEMPLATES_FOLDER "additional_chat_templates"

/* Start it zeroed. It owns the names and the data. */
typedef struct cz_model_files {
    cz_attachment *files;
    size_t count;
    size_t capacity;
} cz_model_files;

/* NULL if there is none of that name. */
const cz_attachment *cz_model_files_find(const cz_model_files *files, const char *name);

/* Adds a file, or replaces the one of that name. It takes `bytes`, also if it fails. */
cz_status cz_model_files_put(cz_model_files *files, const char *name, cz_string *bytes,
                             cz_error *err);

/* The same for a config, which is `text` as cz_config_set_members() changes it. */
cz_status cz_model_files_edit(cz_model_files *files, const char *name, const char *text,
                              const cz_config_member *members, size_t n_members, cz_error *err);

/* The name that a tag's file has in the folder of a model, or of an adapter. */
const char *cz_name_in_folder(const char *name, bool is_adapter);

/* Reads each file from the checkpoint, the Trainer's folder around it, or else the folder `base`,
 * which may be NULL. The config is made to fit the assembly in `dtype`. An absent config is added
 * to the assembly's warnings, and a damaged one is a failure. Clear the files also after a
 * failure. */
cz_status cz_model_files_read(const cz_ckpt *ckpt, const char *base, cz_dtype dtype,
                              cz_assembly *assembly, cz_model_files *out, cz_error *err);

/* Adds one more file, if `dir` has it. `dir` is a folder that cz_model_files_read() reads. */
cz_status cz_model_files_copy(const cz_ckpt *ckpt, const char *dir, const char *name,
                              cz_model_files *files, cz_error *err);

/* Drops the files that the checkpoint's own folder has, for an output that goes there. */
void cz_model_files_spare(const cz_ckpt *ckpt, cz_model_files *files);

/* Fails if the folder `dir` has a config that the files leave there, and that would not load the
 * assembly. */
cz_status cz_model_files_check_kept(const cz_fs *fs, const char *dir, cz_dtype dtype,
                                    cz_assembly *assembly, const cz_model_files *files,
                                    cz_error *err);

void cz_model_files_clear(cz_model_files *files);

#endif
