/* What the names of tensors mean, by the habits of transformers. */
#ifndef CZ_CKPT_HF_NAMES_H
#define CZ_CKPT_HF_NAMES_H

#include "ckpt/table/table.h"
#include "core/text.h"

/* The longest name that is matched against a base or read as an adapter's. */
#define CZ_MAX_NAME_LENGTH 500

/* Room for a name that is made of two. Use its `.text` within the same expression. */
typedef struct cz_name {
    char text[2 * CZ_MAX_NAME_LENGTH + 24];
} cz_name;

cz_name cz_name_of(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* `holder` says where the name is from. */
cz_status cz_name_check(const char *name, const char *holder, cz_error *err);

/* What follows the prefix and a dot after it, or the whole name. `prefix` may be NULL. */
const char *cz_name_strip(const char *name, const char *prefix);

/* Whether its last components are `ending`. */
bool cz_name_ends(const char *name, const char *ending);

/* The sets of tensors that a model with tied word embeddings holds once. */
typedef enum cz_tie {
    CZ_TIE_NONE,
    CZ_TIE_EMBEDDING, /* The token embedding, and the matrix that turns states into logits. */
    CZ_TIE_HEAD_BIAS,
    CZ_N_TIES,
} cz_tie;

cz_tie cz_name_tie(const char *name);

/* Whether it is of a last layer, whose rows are tokens or labels. */
bool cz_name_is_head(const char *name);

/* Whether it is of a classifier's last layer. */
bool cz_name_is_label_head(const char *name);

/* The name without what transformers renames as it loads a model: the modules that only wrap
 * others, and the old words for some layers. */
cz_name cz_name_plain(const char *name);

/* The name without the parts that torch.compile() and PyTorch's other wrappers put into it. */
cz_name cz_name_unwrapped(const char *name);

/* One more than the number of the transformer block that it is in, or 0 if it is in none. */
size_t cz_name_depth(const char *name);
/* The greatest of those. */
size_t cz_table_depth(const cz_table *table);

/* What follows the prefix under which a SentenceTransformer holds its transformer, or the whole. */
const char *cz_name_strip_sentence(const char *name);

/* Whether the Python package gave it to a parameter that the optimizer has and the model has not,
 * such as a loss's own. */
bool cz_name_is_outside_model(const char *name);

/* Whether it is a constant, such as a causal mask, that only old releases saved. */
bool cz_is_stale_buffer(const cz_entry *entry);

/* Adds a sentence for the user. */
cz_status cz_warn(cz_names *warnings, cz_error *err, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#endif
