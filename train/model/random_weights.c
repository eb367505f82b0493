#include <math.h>
#include <string.h>

#include "core/memory.h"
#include "core/numbers.h"
#include "train/model/weights.h"

#define MIN_THREADED_NUMEL ((size_t)1 << 14)

/* A table's context is an array of these, which its entries' keys index. */
typedef struct distribution {
    uint64_t seed;
    double mean;
    double deviation;
    double bound;
    size_t zeros_begin;
    size_t zeros_end;
} distribution;

/* The Box-Muller transform, on the two halves of one random number. */
static float standard_normal(uint64_t bits)
{
    const float radius_draw = ((float)(bits >> 32) + 1) * 0x1p-32F;
    const float angle = (float)(uint32_t)bits * (float)(2 * M_PI * 0x1p-32);
    return sqrtf(-2 * logf(radius_draw)) * cosf(angle);
}

static cz_status draw(void *context, const cz_entry *entry, size_t begin, size_t numel, void *dst,
                      cz_error *err)
{
    (void)err;
    const distribution from = ((const distribution *)context)[entry->key];
    float *values = dst;
#pragma omp parallel for if (numel >= MIN_THREADED_NUMEL)
    for (size_t i = 0; i < numel; i++) {
        const uint64_t bits = cz_mix(from.seed, begin + i);
        if (begin + i >= from.zeros_begin && begin + i < from.zeros_end)
            values[i] = 0;
        else if (from.bound > 0)
            values[i] = (float)(from.bound * ((double)(bits >> 11) * 0x1p-52 - 1));
        else
            values[i] = (float)(from.mean + from.deviation * standard_normal(bits));
    }
    return CZ_OK;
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
    cz_status status = cz_table_create(&source, out, err);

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
