#include "ckpt/hf/base/check.h"

#include "ckpt/hf/base/base.h"
#include "core/crc.h"
#include "core/dtype.h"
#include "core/memory.h"
#include "core/numbers.h"

#define CHUNK_NUMEL ((size_t)1 << 18)

static cz_status find_checksum(cz_table *table, const cz_entry *entry, cz_dtype dtype, void *chunk,
                               uint32_t *crc, cz_error *err)
{
    const size_t numel = cz_shape_numel(&entry->shape);
    *crc = 0;
    for (size_t begin = 0; begin < numel; begin += CHUNK_NUMEL) {
        const size_t count = cz_min(CHUNK_NUMEL, numel - begin);
        CZ_TRY(cz_table_read(table, entry, begin, count, dtype, chunk, err));
        *crc = cz_crc32(*crc, chunk, count * cz_dtype_nbytes(dtype));
    }
    return CZ_OK;
}

static cz_status judge(const cz_ckpt *ckpt, const cz_table *base, const cz_listing *differing,
                       cz_names *warnings, cz_error *err)
{
    if (differing->count == 0)
        return CZ_OK;
    if (ckpt->options.allow_mismatch)
        return cz_warn(warnings, err, "the base has other values in %s than the run had",
                       cz_listing_text(differing).text);
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s has other values in %s than the run of %s had; give as --base the model "
                   "that was trained, or take this one with --allow_mismatch",
                   cz_table_name(base), cz_listing_text(differing).text, ckpt->dir);
}

typedef struct base_comparison {
    const cz_ckpt *ckpt;
    const cz_base_lookup *lookup;
    const cz_entry **matches; /* By first entry of the checkpoint, while it may yet be the same. */
    float *own;               /* A chunk of each side. */
    float *other;
    cz_listing differing;
} base_comparison;

static cz_status compare_left_out(base_comparison *c, cz_error *err)
{
    const cz_ckpt *ckpt = c->ckpt;
    for (size_t i = 0; ckpt->missing_checksums && i < ckpt->missing.count; i++) {
        const cz_entry *entry = c->lookup->find(c->lookup->context, ckpt->missing.names[i]);
        uint32_t crc = 0;
        if (!entry)
            continue;
        CZ_TRY(find_checksum(c->lookup->base, entry, ckpt->run.weight_dtype, c->other, &crc, err));
        if (crc != ckpt->missing_checksums[i])
            cz_listing_add(&c->differing, ckpt->missing.names[i]);
    }
    return CZ_OK;
}

/* A classifier's last layer may have been drawn anew. Returns how many have a match. */
static size_t match_frozen(base_comparison *c)
{
    const cz_table *own = c->ckpt->table;
    size_t n_matches = 0;
    for (size_t i = 0; i < cz_table_n_entries(own); i++) {
        const cz_entry *entry = cz_table_entry(own, i);
        if (entry->role != CZ_ROLE_WEIGHT || entry->kind != CZ_KIND_FROZEN)
            continue;
        const cz_entry **slot = &c->matches[cz_table_index(own, cz_table_untie(own, entry))];
        const cz_entry *match = c->lookup->find(c->lookup->context, entry->name);
        if (*slot || !match || cz_name_is_label_head(match->name) ||
            !cz_dtype_is_float(entry->dtype) || !cz_dtype_is_float(match->dtype))
            continue;
        *slot = match;
        n_matches++;
    }
    return n_matches;
}

/* Of a resized embedding, the rows that both have count. */
static cz_status compare_piece(void *state, const cz_entry *entry, size_t begin, size_t numel,
                               cz_error *err)
{
    base_comparison *c = state;
    const cz_entry **match = &c->matches[cz_table_index(c->ckpt->table, entry)];
    const size_t end = *match ? cz_min(begin + numel, cz_shape_numel(&(*match)->shape)) : 0;
    for (size_t at = begin; at < end; at += CHUNK_NUMEL) {
        const size_t count = cz_min(CHUNK_NUMEL, end - at);
        CZ_TRY(cz_table_read(c->ckpt->table, entry, at, count, CZ_FP32, c->own, err));
        CZ_TRY(cz_table_read(c->lookup->base, *match, at, count, CZ_FP32, c->other, err));
        size_t n_same = 0;
        while (n_same < count && cz_is_same_weight(c->own[n_same], c->other[n_same]))
            n_same++;
        if (n_same < count) {
            cz_listing_add(&c->differing, entry->name);
            *match = NULL;
            break;
        }
    }
    return CZ_OK;
}

cz_status cz_check_base(const cz_ckpt *ckpt, const cz_base_lookup *lookup, cz_names *warnings,
                        cz_error *err)
{
    base_comparison c = {.ckpt = ckpt, .lookup = lookup};
    cz_status status;

    CZ_TRY_CLEANUP(CZ_NEW(c.matches, cz_table_n_entries(ckpt->table), err));
    CZ_TRY_CLEANUP(CZ_NEW(c.own, CHUNK_NUMEL, err));
    CZ_TRY_CLEANUP(CZ_NEW(c.other, CHUNK_NUMEL, err));
    CZ_TRY_CLEANUP(compare_left_out(&c, err));
    /* A checkpoint does not say which of its frozen tensors trained first. */
    if (!ckpt->run.froze_trained && match_frozen(&c) > 0)
        CZ_TRY_CLEANUP(
            cz_table_walk(ckpt->table, CZ_ROLE_WEIGHT, &(cz_visitor){compare_piece, &c}, err));
    status = judge(ckpt, lookup->base, &c.differing, warnings, err);

cleanup:
    free(c.other);
    free(c.own);
    free(c.matches);
    return status;
}
