/* A SentenceTransformer's state dict as a folder. Its names start with a module's number, but in a
 * folder each module has files of its own, and the transformer's are at the top. */
#ifndef CZ_CKPT_HF_FOLDER_SENTENCE_MODEL_H
#define CZ_CKPT_HF_FOLDER_SENTENCE_MODEL_H

#include "ckpt/hf/folder/model_files.h"

/* Leaves the transformer's tensors in the assembly, under their own names, and adds the other
 * modules to the files. It does nothing for another kind of model. `base` is a folder or NULL. */
cz_status cz_sentence_unpack(const cz_ckpt *ckpt, const char *base, cz_dtype dtype,
                             cz_assembly *assembly, cz_model_files *files, cz_error *err);

#endif
