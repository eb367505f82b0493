#include <math.h>
#include <string.h>

#include "ckpt/table/table.h"
#include "core/memory.h"
#include "core/numbers.h"
#include "core/vectors.h"
#include "train/model/weights.h"

#define BLOCK_NUMEL 2048
#define N_OCTANTS 8

/* A table's context is an array of these, which its entries' keys index. */
typedef struct distribution {
    uint64_t seed;
    double mean;
    double deviation;
    double bound;
    size_t zeros_begin;
    size_t zeros_end;
} distribution;

/* cosf() branches on the octant of its angle. Random ones would be mispredicted, at a cost above
 * that of all the arithmetic, so the angles go octant by octant. */
static void take_cosines(float *angles, const uint8_t *octants, size_t numel)
{
    uint16_t members[N_OCTANTS][BLOCK_NUMEL];
    size_t counts[N_OCTANTS] = {0};
    for (size_t i = 0; i < numel; i++)
        members[octants[i]][counts[octants[i]]++] = (uint16_t)i;
    for (size_t octant = 0; octant < N_OCTANTS; octant++) {
        for (size_t i = 0; i < counts[octant]; i++) {
            /* NOLINTNEXTLINE(clang-analyzer-core.uninitialized.ArraySubscript): it was counted. */
            float *angle = &angles[members[octant][i]];
            *angle = cosf(*angle);
        }
    }
}

/* At most a block. The Box-Muller transform, on the two halves of one random number. */
CZ_WITH_WIDEST_VECTORS static void draw_normal(distribution from, size_t begin, size_t numel,
                                               float *values)
{
    float angles[BLOCK_NUMEL];
    uint8_t octants[BLOCK_NUMEL] = {0};
    for (size_t i = 0; i < numel; i++) {
        const uint64_t bits = cz_mix(from.seed, begin + i);
        values[i] = ((float)(uint32_t)(bits >> 32) + 1) * 0x1p-32F;
        angles[i] = (float)(uint32_t)bits * (float)(2 * M_PI * 0x1p-32);
        octants[i] = (uint8_t)((uint32_t)bits >> 29);
    }
    for (size_t i = 0; i < numel; i++)
        values[i] = logf(values[i]);
    take_cosines(angles, octants, numel);
    for (size_t i = 0; i < numel; i++)
        values[i] = (float)(from.mean + from.deviation * (sqrtf(-2 * values[i]) * angles[i]));
}

static void draw_uniform(distribution from, size_t begin, size_t numel, float *values)
{
    for (size_t i = 0; i < numel; i++) {
        const uint64_t bits = cz_mix(from.seed, begin + i);
        values[i] = (float)(from.bound * ((double)(bits >> 11) * 0x1p-52 - 1));
    }
}

static cz_status draw(void *context, const cz_entry *entry, size_t begin, size_t numel, void *dst,
                      cz_error *err)
{
    (void)err;
    const distribution from = ((const distribution *)context)[entry->key];
    float *values = dst;
    if (from.bound > 0) {
        draw_uniform(from, begin, numel, values);
    } else {
        for (size_t done = 0; done < numel; done += BLOCK_NUMEL)
            draw_normal(from, begin + done, cz_min(BLOCK_NUMEL, numel - done), values + done);
    }
    for (size_t i = cz_max(begin, from.zeros_begin); i < cz_min(begin + numel, from.zeros_end); i++)
        values[i - begin] = 0;
    return CZ_OK;
}

static bool allows_threads(void *context, const cz_entry *entry)
{
    (void)context, (void)entry;
    return true;
}

static distribution distribution_of(const cz_model_tensor *tensor, uint64_t seed)
{
    distribution result = {
        .seed = cz_hash_bytes(seed, tensor->name, strlen(tensor->name)),
        .mean = tensor->init_mean,
        .deviation = tensor->init_deviation,
        .bound = tensor->init_bound,
    };
    if (tensor->padding.exists) {
        result.zeros_begin = (size_t)tensor->padding.index * tensor->shape.dims[1];
        result.zeros_end = result.zeros_begin + tensor->shape.dims[1];
    }
    return result;
}

/* Lists the tensor under each of its names. */
static cz_status add_entries(cz_table *table, const cz_model_tensor *tensor, size_t key,
                             cz_error *err)
{
    cz_entry entry = CZ_ENTRY_INIT;
    entry.name = tensor->name;
    entry.dtype = CZ_FP32;
    entry.shape = tensor->shape;
    entry.key = key;
    CZ_TRY(cz_table_add(table, &entry, err));
    if (!tensor->tied_name)
        return CZ_OK;
    entry.name = tensor->tied_name;
    entry.tied_to = tensor->name;
    return cz_table_add(table, &entry, err);
}

cz_status cz_model_random_weights(const cz_model_tensors *tensors, uint64_t seed, cz_table **out,
                                  cz_error *err)
{
    distribution *distributions = NULL;
    *out = NULL;
    CZ_TRY(CZ_NEW(distributions, tensors->count, err));
    cz_source source = CZ_SOURCE_INIT;
    source.name = "random weights";
    source.context = distributions;
    source.read = draw;
    source.close = free;
    CZ_TRY(cz_table_create(&source, out, err));
    cz_table_set_hooks(*out, &(cz_table_hooks){.allows_threads = allows_threads});

    cz_status status = CZ_OK;
    for (size_t i = 0; i < tensors->count && status == CZ_OK; i++) {
        const cz_model_tensor *tensor = &tensors->items[i];
        distributions[i] = distribution_of(tensor, seed);
        status = add_entries(*out, tensor, i, err);
    }
    if (status != CZ_OK) {
        cz_table_close(*out);
        *out = NULL;
    }
    return status;
}
