/* The model that a training started from, as a source of tensors under the trained model's names.
 * Either model's names may have a prefix that the other's lack, and transformers may have renamed
 * some tensors as it loaded them. */
#ifndef CZ_CKPT_HF_BASE_BASE_H
#define CZ_CKPT_HF_BASE_BASE_H

#include "ckpt/ckpt.h"
#include "ckpt/hf/names.h"
#include "ckpt/table/view.h"
#include "core/json.h"
#include "core/name_map.h"

typedef struct cz_base {
    cz_table *table;
    bool is_attached;
    cJSON *config; /* NULL unless the base is a folder with a config. */
    /* The model's name is `model_prefix` and a rest, where the base's is `base_prefix` and that. */
    cz_name model_prefix;
    cz_name base_prefix;
    /* The entries by their plain names. Entries whose plain names are equal are left out. */
    cz_names plain_names;
    cz_name_map by_plain_name;
    bool is_renamed; /* Some of the model's names are found only by those. */
    bool is_own;     /* It is the one that the checkpoint holds. */
    /* The tensor that stands for each tie, or NULL if the base does not tie those. */
    const cz_entry *tied[CZ_N_TIES];
} cz_base;

/* False for NULL, and for a folder with only a config or a tokenizer. */
bool cz_base_has_weights(const cz_fs *fs, const char *path);

/* `base` is zeroed. Close it also after a failure. Its tensors are converted as the checkpoint
 * records that transformers would. */
cz_status cz_base_open(const cz_ckpt *ckpt, const char *path, cz_base *base, cz_error *err);
/* The same for the base within a checkpoint. The caller sets its table, with the model's ties. */
cz_status cz_base_adopt(const cz_ckpt *ckpt, cz_base *base, cz_error *err);
void cz_base_close(cz_base *base);

/* Attaches the table to a view, which owns it from then on. */
cz_status cz_base_attach(cz_base *base, cz_view *view, cz_error *err);

/* Chooses the prefixes with which most of the model's names are found. It fails if none is. */
cz_status cz_base_align(cz_base *base, const char *const *names, size_t n_names, cz_error *err);

/* The base's entry for one of the model's names, or NULL. */
const cz_entry *cz_base_find(const cz_base *base, const char *name);

/* The model's name for an entry, or a name that transformers renames to that. It is empty if the
 * entry lies outside `base_prefix`. */
cz_name cz_base_model_name(const cz_base *base, const cz_entry *entry);

/* The first entry of the tensor, also where a file holds a tied tensor twice. */
const cz_entry *cz_base_untie(const cz_base *base, const cz_entry *entry);

/* Fails unless the model's tensor has the entry's shape. With `may_resize`, an embedding or a head
 * may have other rows. */
cz_status cz_base_check_shape(const cz_base *base, const cz_entry *entry, const char *name,
                              const cz_shape *shape, bool may_resize, cz_error *err);

/* Whether a value is the other, or a copy of it that was rounded to 16 bits. */
bool cz_is_same_weight(float a, float b);

/* Whether two tensors of one shape begin with such values. */
cz_status cz_begin_alike(cz_table *table_a, const cz_entry *a, cz_table *table_b, const cz_entry *b,
                         bool *out, cz_error *err);

#endif
