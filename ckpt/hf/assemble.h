/* From a checkpoint to the weights of a model, or of its adapter. */
#ifndef CZ_CKPT_HF_ASSEMBLE_H
#define CZ_CKPT_HF_ASSEMBLE_H

#include "ckpt/ckpt.h"
#include "ckpt/table/view.h"

#define CZ_ORIGIN_BASE "the base"

typedef struct cz_assembly {
    cz_table *table;  /* It borrows the checkpoint. */
    bool is_borrowed; /* It is the checkpoint's own table, moments and all. */
    cz_names warnings;
    bool is_adapter;
    /* NULL, or the path of PEFT's own file beside the checkpoint, if tensors come from it. */
    char *adapter_path;
    /* Where the training makes the base's config untrue. */
    bool unties_embeddings;
    size_t vocab_size; /* 0: it has not changed. */
    /* What a base showed, or NULL: the prefix that its names lack, and a tensor of a layer that has
     * taken the place of one of its own. */
    char *prefix_over_base;
    char *replaced_layer;
} cz_assembly;

/* Fails if the options contradict each other. */
cz_status cz_weights_options_check(const cz_weights_options *options, cz_error *err);

/* cz_ckpt_weights(), with all that it finds out. With `may_borrow`, weights that need no change
 * cost no memory. Clear `out` also after a failure. */
cz_status cz_assemble(cz_ckpt *ckpt, const cz_weights_options *options, bool may_borrow,
                      cz_assembly *out, cz_error *err);

/* Replaces the table by an empty view of it, which keeps it open. */
cz_status cz_assembly_begin_view(cz_assembly *assembly, cz_view **view, cz_error *err);

void cz_assembly_clear(cz_assembly *assembly);

#endif
