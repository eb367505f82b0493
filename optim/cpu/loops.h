/* The inner loops of the CPU kernels: one thread, whole vectors, a table for each instruction set.
 * kernels.c shares the work among threads and deals with what does not fill a vector. */
#ifndef CZ_OPTIM_CPU_LOOPS_H
#define CZ_OPTIM_CPU_LOOPS_H

#include "optim/update.h"

/* Loops take a multiple of this many elements, which every vector's width divides. The scalar
 * `adamw` and `accumulate` take any number. */
#define CZ_LANES ((size_t)16)

typedef struct cz_accumulation {
    void *dst;
    const void *src;
    cz_dtype dst_dtype;
    cz_dtype src_dtype;
    bool add;
} cz_accumulation;

/* Each works on the elements [begin, end). */
typedef struct cz_loops {
    void (*adamw)(const cz_update *update, size_t begin, size_t end);
    /* On 8-bit state. It counts in whole blocks. */
    void (*adamw_blocks)(const cz_update *update, size_t begin, size_t end);
    /* Adds the square of element begin + i to lanes[i % CZ_LANES], in the order of i. */
    void (*add_squares)(double *lanes, const void *grad, cz_dtype dtype, size_t begin, size_t end);
    void (*accumulate)(const cz_accumulation *accumulation, size_t begin, size_t end);
} cz_loops;

extern const cz_loops cz_scalar_loops;
extern const cz_loops cz_avx2_loops;
extern const cz_loops cz_avx512_loops;
extern const cz_loops cz_neon_loops;

#endif
