/* The memory traffic of an AdamW step with no arithmetic: the limit for any kernel. It reads 16-bit
 * gradients, reads and writes three fp32 arrays, and writes 16-bit weights. Which way is fastest
 * depends on the machine, so a benchmark tries them all. */
#ifndef CZ_TOOLS_BENCH_PROGRAMS_TRAFFIC_H
#define CZ_TOOLS_BENCH_PROGRAMS_TRAFFIC_H

#include "optim/kernels.h"

/* The elements in a cache line of weights. */
#define TRAFFIC_LINE_NUMEL 32

typedef enum traffic_option {
    TRAFFIC_PREFETCH = 1, /* Asks for each line ahead of its use. */
    TRAFFIC_STREAM = 2,   /* Writes weights past the cache, without reading them first (x86). */
    TRAFFIC_IN_TURN = 4,  /* Goes through one array after the other, not all side by side. */
    TRAFFIC_ALL_OPTIONS = 7,
} traffic_option;

/* The arrays are whole, aligned cache lines. The weights become a copy of the gradients, and the
 * other values stay. */
void move_memory(const cz_segment *arrays, unsigned options);

#endif
