/* The files in which sentence-transformers keeps what it adds to a model. */
#ifndef CZ_CKPT_HF_FOLDER_SENTENCE_FILES_H
#define CZ_CKPT_HF_FOLDER_SENTENCE_FILES_H

#include "ckpt/hf/names.h"

#define CZ_POOLING_FOLDER "1_Pooling"
#define CZ_NORMALIZE_FOLDER "2_Normalize"

typedef enum cz_sentence_role {
    CZ_SENTENCE_MODULES,
    CZ_SENTENCE_SETTINGS,
    CZ_SENTENCE_TRANSFORMER,
    CZ_SENTENCE_POOLING,
    CZ_SENTENCE_NORMALIZE,
    CZ_N_SENTENCE_ROLES,
} cz_sentence_role;

typedef struct cz_sentence_file {
    const char *name;
    const char *name_in_tag; /* A tag holds no folders. */
} cz_sentence_file;

/* By role, and then one with NULL names. */
const cz_sentence_file *cz_sentence_files(void);

/* The `name_in_tag` of any module's file. */
cz_name cz_sentence_name_in_tag(const char *name);

#endif
