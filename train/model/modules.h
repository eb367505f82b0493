/* The tensors of each kind of module: their names, shapes and starting values, and LoRA's. */
#ifndef CZ_TRAIN_MODEL_MODULES_H
#define CZ_TRAIN_MODEL_MODULES_H

#include "train/model/graph.h"

/* The most that one unit adds: a gated block with every bias and adapter has 28, and its norms. */
#define CZ_MAX_UNIT_TENSORS 48

/* A list of tensors in the making, with room for all. */
typedef struct cz_module_list {
    const cz_model_config *config;
    cz_model_tensor *items;
    size_t count;
    size_t unit; /* Which gets the next tensors. */
} cz_module_list;

/* These return the index of the tensor. An embedding is [n_entries, width]. */
size_t cz_add_embedding(cz_module_list *list, cz_model_module module, size_t n_entries,
                        cz_padding padding);
size_t cz_add_head_bias(cz_module_list *list);

/* These fill in the tensors of a node. Set its module first, and a linear node's `out_width`. */
void cz_add_norm(cz_module_list *list, size_t width, cz_graph_node *node);
/* Siblings' weights follow each other, as do their biases and each LoRA factor, so that a device
 * can take them as one tensor. */
void cz_add_linears(cz_module_list *list, size_t in_width, bool has_bias, cz_graph_node *nodes,
                    size_t n_nodes);

/* Whether LoRA trains a copy of a module outside the blocks. */
bool cz_is_copied(const cz_model_config *config, cz_model_module module);

/* Once all are added: each of LoRA's targets must have got an adapter, and each of its copies must
 * name a module. */
cz_status cz_check_lora_names(const cz_module_list *list, cz_error *err);

/* The family's `tied_weight` or `tied_bias`, without PEFT's prefix unless the model has LoRA. */
const char *cz_tied_name(const cz_model_config *config, const char *peft_name);

#endif
