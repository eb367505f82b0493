/* Every tensor of a checkpoint, and where its elements are. */
#ifndef CZ_CKPT_FORMATS_DEEPSPEED_LAYOUT_H
#define CZ_CKPT_FORMATS_DEEPSPEED_LAYOUT_H

#include "ckpt/formats/deepspeed/flat.h"
#include "ckpt/formats/deepspeed/pickled.h"
#include "core/name_map.h"

typedef enum cz_ds_home {
    CZ_DS_NOWHERE,      /* The files only mention it. */
    CZ_DS_IN_GROUP,     /* Cut over the optimizer's files. */
    CZ_DS_IN_FRAGMENTS, /* Cut over the model files of stage 3. */
    CZ_DS_IN_MODEL,     /* Whole in the first model file. */
} cz_ds_home;

typedef enum cz_ds_moments {
    CZ_DS_NO_MOMENTS,
    CZ_DS_ZERO_MOMENTS, /* Adam has yet to make them. */
    CZ_DS_STORED_MOMENTS,
} cz_ds_moments;

typedef struct cz_ds_tensor {
    const char *name; /* As the optimizer or the frozen fragments have it. */
    const char *origin;
    cz_shape shape;
    size_t numel;
    cz_kind kind;
    cz_ds_home home;
    cz_ds_moments moments;
    cz_dtype dtypes[CZ_N_ROLES];
    uint64_t n_updates;
    size_t entry; /* Its first weight in the table. The moments follow that. */
    union {
        struct {
            /* Its group, or the number of its fragment. */
            size_t part;
            /* Where it starts in the whole group, or in stage 3 in each rank's partition. */
            size_t offset;
            /* Its weight in `module`, which a master rounds to. Empty if there is none. */
            cz_ds_flat rounded;
        };
        cz_torch_tensor *views[CZ_N_ROLES]; /* In the model file. */
    };
} cz_ds_tensor;

/* Tensors that the optimizer lays end to end. In stage 3 it is one of DeepSpeed's sub-groups. */
typedef struct cz_ds_group {
    size_t first;
    size_t end;
    size_t numel;
    size_t partition_numel;
} cz_ds_group;

/* Set the first three fields, and zero the rest. */
typedef struct cz_ds_layout {
    size_t n_ranks;
    bool cuts_tensors; /* Each tensor is cut over the ranks, as in stage 3, and not each group. */
    cz_ckpt_options options;

    /* First the tensors in groups, then those in fragments, then the rest. */
    cz_ds_tensor *tensors;
    size_t n_tensors;
    size_t capacity;
    cz_ds_group *groups;
    size_t n_groups;
    size_t first_fragment;
    size_t n_fragments;
    cz_dtype weight_dtype;

    /* Only until the table is filled. */
    cz_names names;      /* In no order. */
    cz_name_map by_name; /* To a tensor. */
    const char **order;  /* The names, as the state dict has them. */
    size_t n_ordered;
} cz_ds_layout;

void cz_ds_layout_clear(cz_ds_layout *layout);

/* Adds a tensor that is nowhere yet. The pointer lasts until the next one. */
cz_status cz_ds_add_tensor(cz_ds_layout *layout, const char *name, const cz_shape *shape,
                           cz_ds_tensor **out, cz_error *err);
/* Gives a tensor one more name. */
cz_status cz_ds_add_name(cz_ds_layout *layout, const char *name, size_t tensor, cz_error *err);
/* Says where in the model file one role of a tensor is. */
cz_status cz_ds_set_view(cz_ds_tensor *tensor, cz_role role, const cz_torch_tensor *view,
                         cz_error *err);

const char *cz_ds_master_origin(cz_dtype dtype);

/* Elements [begin, begin + numel) of a tensor, which start at `offset` in a rank's flat. */
typedef struct cz_ds_piece {
    size_t begin;
    size_t numel;
    size_t offset;
} cz_ds_piece;

/* These two are for tensors that are cut over ranks. A piece may be empty. */
cz_ds_piece cz_ds_piece_of(const cz_ds_layout *layout, const cz_ds_tensor *tensor, size_t rank);
size_t cz_ds_rank_of(const cz_ds_layout *layout, const cz_ds_tensor *tensor, size_t element);

/* The tensors [*first, *end) of a group, outside of which the rank has no piece. */
void cz_ds_tensors_of(const cz_ds_layout *layout, const cz_ds_group *group, size_t rank,
                      size_t *first, size_t *end);

/* Moves the names into the checkpoint's table and its list of missing ones. An entry's key is its
 * tensor's index. */
cz_status cz_ds_fill_table(cz_ds_layout *layout, cz_ckpt *ckpt, cz_error *err);

#endif
