#include "ckpt/formats/deepspeed/source.h"

#include <string.h>

#include "core/dtype.h"
#include "core/memory.h"
#include "core/numbers.h"

static cz_status read_cut(cz_ds_source *s, const cz_entry *entry, size_t begin, size_t numel,
                          void *dst, cz_error *err)
{
    const cz_ds_tensor *tensor = &s->layout.tensors[entry->key];
    const bool in_group = tensor->home == CZ_DS_IN_GROUP;
    for (size_t done = 0, count = 0; done < numel; done += count) {
        const size_t rank = cz_ds_rank_of(&s->layout, tensor, begin + done);
        const cz_ds_piece piece = cz_ds_piece_of(&s->layout, tensor, rank);
        const size_t in_piece = begin + done - piece.begin;
        count = cz_min(piece.numel - in_piece, numel - done);

        cz_ds_shard *shard =
            cz_ds_shard_at(&s->shards, in_group ? CZ_DS_OPTIMIZER_FILE : CZ_DS_MODEL_FILE, rank);
        CZ_TRY(cz_ds_select(&s->shards, shard, err));
        const cz_ds_flat *flat = in_group ? &shard->partitions[tensor->part].flats[entry->role]
                                          : &shard->fragments[tensor->part];
        const cz_torch_tensor view = cz_ds_slice(flat, piece.offset, piece.numel);
        CZ_TRY(cz_torch_read(shard->file, &view, in_piece, count,
                             cz_element(dst, entry->dtype, done), err));
    }
    return CZ_OK;
}

static cz_status read_entry(void *context, const cz_entry *entry, size_t begin, size_t numel,
                            void *dst, cz_error *err)
{
    cz_error unwanted;
    err = err ? err : &unwanted;
    cz_ds_source *s = context;
    const cz_ds_tensor *tensor = &s->layout.tensors[entry->key];
    if (entry->role != CZ_ROLE_WEIGHT && tensor->moments == CZ_DS_ZERO_MOMENTS) {
        memset(dst, 0, numel * cz_dtype_nbytes(entry->dtype));
        return CZ_OK;
    }
    if (tensor->home != CZ_DS_IN_MODEL)
        return read_cut(s, entry, begin, numel, dst, err);
    cz_ds_shard *model = s->shards.leads[CZ_DS_MODEL_FILE];
    CZ_TRY(cz_ds_select(&s->shards, model, err));
    return cz_torch_read(model->file, tensor->views[entry->role], begin, numel, dst, err);
}

typedef struct walker {
    cz_ds_source *source;
    cz_role role;
    const cz_visitor *visitor;
} walker;

static bool has_role(const cz_ds_tensor *tensor, cz_role role)
{
    return role == CZ_ROLE_WEIGHT || tensor->moments != CZ_DS_NO_MOMENTS;
}

static cz_status visit(const walker *w, const cz_ds_tensor *tensor, size_t begin, size_t numel,
                       cz_error *err)
{
    if (numel == 0 || !has_role(tensor, w->role))
        return CZ_OK;
    const cz_entry *entry = cz_table_entry(w->source->table, tensor->entry + w->role);
    return w->visitor->visit(w->visitor->state, entry, begin, numel, err);
}

static cz_status visit_pieces(const walker *w, size_t first, size_t end, size_t rank, cz_error *err)
{
    const cz_ds_layout *layout = &w->source->layout;
    for (size_t i = first; i < end; i++) {
        const cz_ds_piece piece = cz_ds_piece_of(layout, &layout->tensors[i], rank);
        CZ_TRY(visit(w, &layout->tensors[i], piece.begin, piece.numel, err));
    }
    return CZ_OK;
}

static cz_status visit_groups(const walker *w, size_t rank, cz_error *err)
{
    const cz_ds_layout *layout = &w->source->layout;
    for (size_t i = 0; i < layout->n_groups; i++) {
        size_t first = 0;
        size_t end = 0;
        cz_ds_tensors_of(layout, &layout->groups[i], rank, &first, &end);
        CZ_TRY(visit_pieces(w, first, end, rank, err));
    }
    return CZ_OK;
}

/* A tensor that lies whole in the model file. */
typedef struct stop {
    size_t storage;
    size_t offset;
    const cz_ds_tensor *tensor;
} stop;

static int compare_stops(const void *a, const void *b)
{
    const stop *left = a;
    const stop *right = b;
    if (left->storage != right->storage)
        return left->storage < right->storage ? -1 : 1;
    return (left->offset > right->offset) - (left->offset < right->offset);
}

static cz_status visit_whole(const walker *w, cz_error *err)
{
    const cz_ds_layout *layout = &w->source->layout;
    stop *stops = NULL;
    size_t count = 0;
    CZ_TRY(CZ_NEW(stops, layout->n_tensors, err));
    for (size_t i = 0; i < layout->n_tensors; i++) {
        const cz_ds_tensor *tensor = &layout->tensors[i];
        if (tensor->home != CZ_DS_IN_MODEL)
            continue;
        const cz_torch_tensor *view = tensor->views[w->role];
        stops[count++] = (stop){view ? view->storage : 0, view ? view->offset : 0, tensor};
    }
    qsort(stops, count, sizeof *stops, compare_stops);
    cz_status status = CZ_OK;
    for (size_t i = 0; i < count && status == CZ_OK; i++)
        status = visit(w, stops[i].tensor, 0, stops[i].tensor->numel, err);
    free(stops);
    return status;
}

static cz_status visit_shard(const walker *w, const cz_ds_shard *shard, cz_error *err)
{
    const cz_ds_layout *layout = &w->source->layout;
    if (shard->kind == CZ_DS_OPTIMIZER_FILE)
        return visit_groups(w, shard->rank, err);
    if (shard == w->source->shards.leads[CZ_DS_MODEL_FILE])
        CZ_TRY(visit_whole(w, err));
    return visit_pieces(w, layout->first_fragment, layout->first_fragment + layout->n_fragments,
                        shard->rank, err);
}

static cz_status walk_shard(const walker *w, cz_ds_shard *shard, cz_error *err)
{
    cz_ds_shards *shards = &w->source->shards;
    const bool was_loaded = shard->file != NULL;
    CZ_TRY(cz_ds_select(shards, shard, err));
    cz_torch_begin_checks(shard->file);
    CZ_TRY(visit_shard(w, shard, err));
    CZ_TRY(cz_ds_select(shards, shard, err)); /* The visitor may have read from other files. */
    CZ_TRY(cz_torch_finish_checks(shard->file, err));
    if (!was_loaded)
        cz_ds_release(shards, shard);
    return CZ_OK;
}

static cz_status walk(void *context, cz_role role, const cz_visitor *visitor, cz_error *err)
{
    cz_error unwanted;
    err = err ? err : &unwanted;
    const walker w = {context, role, visitor};
    cz_ds_shards *shards = &w.source->shards;
    CZ_TRY(cz_ds_require_sound(shards, err));
    for (size_t i = 0; i < shards->count; i++) {
        if (!cz_ds_is_only_compared(shards, &shards->all[i]))
            CZ_TRY(walk_shard(&w, &shards->all[i], err));
    }
    return CZ_OK;
}

static cz_status verify(void *context, cz_audit *audit, cz_error *err)
{
    cz_error unwanted;
    cz_ds_source *s = context;
    return cz_ds_verify(&s->shards, audit, err ? err : &unwanted);
}

static void park(void *context)
{
    cz_ds_source *s = context;
    cz_ds_park(&s->shards);
}

static void close_source(void *context)
{
    cz_ds_source *s = context;
    cz_ds_shards_clear(&s->shards);
    cz_ds_layout_clear(&s->layout);
    free(s);
}

cz_status cz_ds_source_create(cz_ckpt *ckpt, cz_ds_source **out, cz_error *err)
{
    cz_ds_source *s = NULL;
    CZ_TRY(CZ_NEW(s, 1, err));
    s->shards = (cz_ds_shards){.fs = ckpt->fs, .dir = ckpt->dir, .layout = &s->layout};
    const cz_source source = {sizeof source, ckpt->dir, s, read_entry, close_source};
    CZ_TRY(cz_table_create(&source, &ckpt->table, err));
    cz_table_set_hooks(ckpt->table,
                       &(cz_table_hooks){.walk = walk, .verify = verify, .park = park});
    s->table = ckpt->table;
    *out = s;
    return CZ_OK;
}
