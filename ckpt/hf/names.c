#include "ckpt/hf/names.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/numbers.h"
#include "core/text.h"

cz_name cz_name_of(const char *format, ...)
{
    cz_name name;
    va_list args;
    va_start(args, format);
    vsnprintf(name.text, sizeof name.text, format, args);
    va_end(args);
    return name;
}

cz_status cz_name_check(const char *name, const char *holder, cz_error *err)
{
    if (strlen(name) <= CZ_MAX_NAME_LENGTH)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_UNSUPPORTED,
                   "%s: the name \"%.80s...\" has more than %d bytes; shorten it", holder, name,
                   CZ_MAX_NAME_LENGTH);
}

const char *cz_name_strip(const char *name, const char *prefix)
{
    if (!prefix || !*prefix || !cz_starts_with(name, prefix))
        return name;
    const char *rest = name + strlen(prefix);
    if (cz_ends_with(prefix, "."))
        return *rest ? rest : name;
    return rest[0] == '.' && rest[1] ? rest + 1 : name;
}

bool cz_name_ends(const char *name, const char *ending)
{
    if (!cz_ends_with(name, ending))
        return false;
    const size_t start = strlen(name) - strlen(ending);
    return start == 0 || name[start - 1] == '.';
}

static bool ends_in_any(const char *name, const char *const *endings)
{
    while (*endings && !cz_name_ends(name, *endings))
        endings++;
    return *endings != NULL;
}

static const char *const embeddings[] = {
    "wte.weight",    "embed_tokens.weight",   "word_embeddings.weight", "tokens_embed.weight",
    "shared.weight", "tok_embeddings.weight", "embed_in.weight",        NULL,
};

static const char *const token_heads[] = {
    "lm_head.weight",         "lm_head.decoder.weight", "predictions.decoder.weight",
    "vocab_projector.weight", "embed_out.weight",       NULL,
};

static const char *const token_biases[] = {
    "lm_head.bias", "lm_head.decoder.bias", "predictions.bias", "predictions.decoder.bias", NULL,
};

cz_tie cz_name_tie(const char *name)
{
    if (ends_in_any(name, embeddings) || ends_in_any(name, token_heads))
        return CZ_TIE_EMBEDDING;
    return ends_in_any(name, token_biases) ? CZ_TIE_HEAD_BIAS : CZ_TIE_NONE;
}

bool cz_name_is_label_head(const char *name)
{
    static const char *const label_heads[] = {
        "score.weight",
        "classifier.weight",
        "classifier.bias",
        "classifier.out_proj.weight",
        "classifier.out_proj.bias",
        NULL,
    };
    return ends_in_any(name, label_heads);
}

bool cz_name_is_head(const char *name)
{
    return ends_in_any(name, token_heads) || ends_in_any(name, token_biases) ||
           cz_name_is_label_head(name);
}

/* Whether the first component of `rest` is `word`. */
static bool starts_with_part(const char *rest, const char *word)
{
    return strcspn(rest, ".") == strlen(word) && cz_starts_with(rest, word);
}

/* Each change is a module's name, and what takes the place of that and its dot. */
static cz_name change_parts(const char *name, const char *const changes[][2], size_t n_changes)
{
    cz_name plain = {""};
    for (const char *dot = strchr(name, '.'); dot; name = dot + 1, dot = strchr(name, '.')) {
        size_t i = 0;
        while (i < n_changes && !starts_with_part(name, changes[i][0]))
            i++;
        if (i < n_changes)
            plain = cz_name_of("%s%s", plain.text, changes[i][1]);
        else
            plain = cz_name_of("%s%.*s", plain.text, (int)(dot + 1 - name), name);
    }
    return cz_name_of("%s%s", plain.text, name);
}

cz_name cz_name_unwrapped(const char *name)
{
    static const char *const changes[][2] = {
        {"_orig_mod", ""},
        {"_checkpoint_wrapped_module", ""},
        {"_fsdp_wrapped_module", ""},
    };
    return change_parts(name, changes, CZ_LENGTH(changes));
}

cz_name cz_name_plain(const char *name)
{
    static const char *const changes[][2] = {
        {"model", ""},        {"language_model", ""},    {"text_model", ""},
        {"vision_model", ""}, {"embed_out", "lm_head."}, {"block_sparse_moe", "mlp."},
    };
    return change_parts(cz_name_unwrapped(name).text, changes, CZ_LENGTH(changes));
}

size_t cz_name_depth(const char *name)
{
    static const char *const lists[] = {"layers", "layer", "h", "blocks", "block"};
    for (const char *dot = strchr(name, '.'); dot; name = dot + 1, dot = strchr(name, '.')) {
        for (size_t i = 0; i < CZ_LENGTH(lists) && dot[1] >= '0' && dot[1] <= '9'; i++) {
            if (starts_with_part(name, lists[i]))
                return strtoul(dot + 1, NULL, 10) + 1;
        }
    }
    return 0;
}

size_t cz_table_depth(const cz_table *table)
{
    size_t depth = 0;
    for (size_t i = 0; i < cz_table_n_entries(table); i++)
        depth = cz_max(depth, cz_name_depth(cz_table_entry(table, i)->name));
    return depth;
}

bool cz_name_is_outside_model(const char *name)
{
    return cz_starts_with(name, "_outside_model.");
}

const char *cz_name_strip_sentence(const char *name)
{
    const char *rest = cz_name_strip(name, "0.auto_model.");
    return rest != name ? rest : cz_name_strip(name, "0.model.");
}

bool cz_is_stale_buffer(const cz_entry *entry)
{
    static const char *const constants[] = {
        "masked_bias", "rotary_emb.inv_freq", "embeddings.position_ids", "attn.causal_mask", NULL,
    };
    /* A bias of four dimensions is a causal mask. */
    return ends_in_any(entry->name, constants) ||
           (cz_name_ends(entry->name, "bias") && entry->shape.n_dims == 4 &&
            (strstr(entry->name, "attn.bias") || strstr(entry->name, "attention.bias")));
}

cz_status cz_warn(cz_names *warnings, cz_error *err, const char *format, ...)
{
    cz_error warning;
    va_list args;
    va_start(args, format);
    vsnprintf(warning.message, sizeof warning.message, format, args);
    va_end(args);
    return cz_names_add(warnings, warning.message, err);
}
