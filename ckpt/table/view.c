#include "ckpt/table/view.h"

#include "core/memory.h"

typedef struct view_source {
    cz_table *table;
    bool owned;
    size_t *shown_as; /* By entry: one more than the index of its first entry in the view, or 0. */
    size_t n_shown;
} view_source;

/* Where an entry of the view comes from. The entry's key is the index of its link. */
typedef struct view_link {
    size_t source;
    const cz_entry *entry;
} view_link;

struct cz_view {
    cz_table *table;
    view_source *sources;
    size_t n_sources;
    size_t source_capacity;
    view_link *links;
    size_t link_capacity;
    size_t active; /* The source that may have files open. */
};

static void park_view(void *context)
{
    const cz_view *view = context;
    if (view->n_sources > 0)
        cz_table_park(view->sources[view->active].table);
}

static cz_table *activate(cz_view *view, size_t source)
{
    if (source != view->active) {
        park_view(view);
        view->active = source;
    }
    return view->sources[source].table;
}

static cz_status read_view(void *context, const cz_entry *entry, size_t begin, size_t numel,
                           void *dst, cz_error *err)
{
    cz_view *view = context;
    const view_link *link = &view->links[entry->key];
    return cz_table_read(activate(view, link->source), link->entry, begin, numel, entry->dtype, dst,
                         err);
}

static bool allows_threads(void *context, const cz_entry *entry)
{
    const cz_view *view = context;
    const view_link *link = &view->links[entry->key];
    return cz_table_allows_threads(view->sources[link->source].table, link->entry);
}

/* Passes a source's pieces on to the view's visitor. */
typedef struct relay {
    const cz_view *view;
    const view_source *source;
    const cz_visitor *visitor;
} relay;

static cz_status relay_piece(void *state, const cz_entry *entry, size_t begin, size_t numel,
                             cz_error *err)
{
    const relay *r = state;
    const size_t shown_as = r->source->shown_as[cz_table_index(r->source->table, entry)];
    if (shown_as == 0)
        return CZ_OK;
    return r->visitor->visit(r->visitor->state, cz_table_entry(r->view->table, shown_as - 1), begin,
                             numel, err);
}

static cz_status walk_view(void *context, cz_role role, const cz_visitor *visitor, cz_error *err)
{
    cz_view *view = context;
    for (size_t i = 0; i < view->n_sources; i++) {
        relay r = {view, &view->sources[i], visitor};
        if (r.source->n_shown > 0)
            CZ_TRY(cz_table_walk(activate(view, i), role, &(cz_visitor){relay_piece, &r}, err));
    }
    return CZ_OK;
}

static cz_status verify_view(void *context, cz_audit *audit, cz_error *err)
{
    cz_view *view = context;
    for (size_t i = 0; i < view->n_sources; i++)
        CZ_TRY(cz_table_verify(activate(view, i), audit, err));
    return CZ_OK;
}

static void close_view(void *context)
{
    cz_view *view = context;
    for (size_t i = 0; i < view->n_sources; i++) {
        if (view->sources[i].owned)
            cz_table_close(view->sources[i].table);
        free(view->sources[i].shown_as);
    }
    free(view->links);
    free(view->sources);
    free(view);
}

cz_status cz_view_create(const char *name, cz_view **view, cz_table **table, cz_error *err)
{
    *table = NULL;
    CZ_TRY(CZ_NEW(*view, 1, err));
    const cz_source source = {sizeof source, name, *view, read_view, close_view};
    CZ_TRY(cz_table_create(&source, table, err));
    const cz_table_hooks hooks = {.walk = walk_view,
                                  .verify = verify_view,
                                  .park = park_view,
                                  .allows_threads = allows_threads};
    cz_table_set_hooks(*table, &hooks);
    (*view)->table = *table;
    return CZ_OK;
}

cz_status cz_view_attach(cz_view *view, cz_table *source, bool owns, cz_error *err)
{
    view_source added = {.table = source, .owned = owns};
    cz_status status = CZ_RESERVE(view->sources, view->source_capacity, view->n_sources + 1, err);
    if (status == CZ_OK)
        status = CZ_NEW(added.shown_as, cz_table_n_entries(source), err);
    if (status != CZ_OK) {
        cz_table_close(owns ? source : NULL);
        return status;
    }
    view->sources[view->n_sources++] = added;
    activate(view, view->n_sources - 1);
    return CZ_OK;
}

cz_status cz_view_show(cz_view *view, const cz_entry *entry, const char *name, const char *origin,
                       cz_error *err)
{
    view_source *source = &view->sources[view->n_sources - 1];
    const cz_entry *original = cz_table_untie(source->table, entry);
    size_t *shown_as = &source->shown_as[cz_table_index(source->table, original)];

    cz_entry shown = *original;
    shown.name = name;
    shown.origin = origin ? origin : original->origin;
    shown.tied_to = *shown_as ? cz_table_entry(view->table, *shown_as - 1)->name : NULL;
    shown.key = cz_table_n_entries(view->table);
    CZ_TRY(CZ_RESERVE(view->links, view->link_capacity, shown.key + 1, err));
    CZ_TRY(cz_table_add(view->table, &shown, err));
    view->links[shown.key] = (view_link){view->n_sources - 1, original};
    source->n_shown++;
    if (!*shown_as)
        *shown_as = shown.key + 1;
    return CZ_OK;
}
