#include "train/model/scratch.h"

#include <assert.h>
#include <limits.h>

#include "core/numbers.h"

static_assert(2 * CZ_MAX_NODES <= sizeof(cz_lifetime) * CHAR_BIT, "each moment has a bit");

/* All moments from the first of `moments` to the last. */
static cz_lifetime span_of(cz_lifetime moments)
{
    if (moments == 0)
        return 0;
    return (UINT64_MAX << __builtin_ctzll(moments)) & (UINT64_MAX >> __builtin_clzll(moments));
}

cz_lifetimes cz_find_lifetimes(const cz_unit_graph *graph, const cz_backward_plan *plan)
{
    cz_lifetimes lives = {0};
    for (size_t i = 0; i < graph->n_nodes; i++) {
        const cz_graph_node *node = &graph->nodes[i];
        const cz_lifetime forward = (cz_lifetime)1 << i;
        const cz_lifetime backward = (cz_lifetime)1 << (2 * graph->n_nodes - 1 - i);
        const cz_graph_value used[] = {node->in, node->out, node->residual, node->stream,
                                       node->saved};
        for (size_t j = 0; j < CZ_LENGTH(used); j++) {
            lives.of_values[used[j]] |= plan->reads[used[j]] ? forward | backward : forward;
            lives.of_grads[used[j]] |= cz_is_loss(node) ? forward : backward;
        }
        lives.of_values[node->low] = UINT64_MAX; /* A gate nearby may use it too. */
    }
    for (cz_graph_value value = 0; value < graph->n_values; value++) {
        lives.of_values[value] = span_of(lives.of_values[value]);
        lives.of_grads[value] = span_of(lives.of_grads[value]);
    }
    return lives;
}

void cz_scratch_add(cz_scratch *scratch, cz_scratch_item item)
{
    size_t index = scratch->count++;
    for (; index > 0 && scratch->items[index - 1].priority < item.priority; index--)
        scratch->items[index] = scratch->items[index - 1];
    scratch->items[index] = item;
}

/* Each buffer in turn takes all the items that are left and that it is free for. */
size_t cz_scratch_place(const cz_scratch *scratch, size_t begin)
{
    bool is_placed[CZ_LENGTH(scratch->items)] = {0};
    size_t end = begin;
    for (size_t first = 0; first < scratch->count; first++) {
        const size_t offset = end;
        cz_lifetime busy = 0;
        for (size_t i = first; i < scratch->count; i++) {
            const cz_scratch_item *item = &scratch->items[i];
            if (is_placed[i] || (item->lifetime & busy))
                continue;
            is_placed[i] = true;
            busy |= item->lifetime;
            *item->offset = offset;
            end = cz_max(end, offset + item->nbytes);
        }
    }
    return end - begin;
}
