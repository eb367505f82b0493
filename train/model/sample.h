/* Some of a tensor's values, spread over all of it. They tell one model from another without
 * reading either whole, since training changes every part of a tensor that it reaches. */
#ifndef CZ_TRAIN_MODEL_SAMPLE_H
#define CZ_TRAIN_MODEL_SAMPLE_H

#include <czero/table.h>

#define CZ_SAMPLE_NUMEL 8192

typedef struct cz_sample {
    size_t numel;
    float values[CZ_SAMPLE_NUMEL];
} cz_sample;

/* The values are rounded to `dtype`. Tensors of one shape are sampled at the same places, which
 * include both ends. */
cz_status cz_sample_read(cz_table *table, const cz_entry *entry, cz_dtype dtype, cz_sample *out,
                         cz_error *err);

#endif
