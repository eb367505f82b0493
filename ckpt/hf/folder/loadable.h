/* from_pretrained() draws anew what a config names and the weights lack, and drops what it does not
 * name. So weights go beside a config only under names that it loads. */
#ifndef CZ_CKPT_HF_FOLDER_LOADABLE_H
#define CZ_CKPT_HF_FOLDER_LOADABLE_H

#include "ckpt/hf/folder/model_files.h"

/* Drops the names of mere wrappers from the assembly, gives it those of save_pretrained() where the
 * checkpoint records them, and fails if the config would still not load it. That is the one among
 * `files`, or else the one in the folder `output`. With neither, and for an adapter, it does
 * nothing. */
cz_status cz_make_loadable(const cz_ckpt *ckpt, const cz_weights_options *options,
                           const cz_model_files *files, const char *output, cz_assembly *assembly,
                           cz_error *err);

#endif
