#include "tests/zero/engine/lender.h"

static cz_status wipe(const lender *l, size_t index, cz_error *err)
{
    const cz_buffer *block = &l->blocks[index];
    return l->device->zero(l->device->context, block->data, block->nbytes, l->device->stream, err);
}

static cz_status take(void *context, size_t unit, size_t nbytes, bool lasting, void **out,
                      cz_error *err)
{
    (void)lasting;
    lender *l = context;
    size_t index = 0;
    while (index < l->n_blocks && (l->owners[index] || l->blocks[index].nbytes < nbytes))
        index++;
    if (index == MAX_LENT_BLOCKS)
        return cz_fail(err, CZ_ERR_MEMORY, "the engine takes too many blocks");
    if (index == l->n_blocks)
        CZ_TRY(cz_buffer_alloc(l->device, nbytes, &l->blocks[l->n_blocks++], err));
    l->owners[index] = unit + 1;
    l->n_out++;
    *out = l->blocks[index].data;
    return wipe(l, index, err);
}

static void give(void *context, size_t unit, void *block)
{
    lender *l = context;
    for (size_t index = 0; index < l->n_blocks; index++) {
        if (l->blocks[index].data != block || l->owners[index] != unit + 1)
            continue;
        l->owners[index] = 0;
        l->n_out--;
        wipe(l, index, NULL);
    }
}

cz_allocator lender_allocator(lender *l)
{
    return (cz_allocator){sizeof(cz_allocator), l, take, give};
}

cz_status lender_close(lender *l, cz_status status, cz_error *err)
{
    for (size_t index = 0; index < l->n_blocks; index++)
        cz_buffer_free(&l->blocks[index]);
    if (status == CZ_OK && l->n_out > 0)
        return cz_fail(err, CZ_ERR_MEMORY, "the engine has kept %zu blocks", l->n_out);
    return status;
}
