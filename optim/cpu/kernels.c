/* The CPU's kernel table: cuts segments into chunks, and has threads run the loops on them. */
#include "optim/kernels.h"

#include <assert.h>
#include <math.h>
#include <string.h>

#include "core/dtype.h"
#include "core/memory.h"
#include "core/numbers.h"
#include "optim/cpu/loops.h"
#include "optim/float_environment.h"
#include "optim/prepare.h"

/* Chunks are counted from the start of their segment. They fix the order in which squares are
 * summed, so another size would change the last bits of a norm. */
#define CHUNK_NUMEL ((size_t)1 << 16)

typedef struct chunk {
    size_t index; /* Among the chunks of all segments. An empty segment has one, which is empty. */
    size_t segment;
    size_t begin;
    size_t vectors_end; /* Fewer than CZ_LANES elements follow. */
    size_t end;
} chunk;

typedef void chunk_work(const void *job, const cz_segment *segment, const chunk *part);

/* A place in the run of all segments' elements, at the start of a chunk. */
typedef struct cursor {
    size_t position;
    chunk next;
} cursor;

static size_t count_chunks(const cz_segment *segment)
{
    return cz_max(cz_divide_up(segment->numel, CHUNK_NUMEL), 1);
}

static chunk take_chunk(cursor *at, const cz_segment *segments)
{
    chunk part = at->next;
    const size_t numel = cz_min(segments[part.segment].numel - part.begin, CHUNK_NUMEL);
    part.end = part.begin + numel;
    part.vectors_end = part.end - numel % CZ_LANES;

    const bool is_last = part.end == segments[part.segment].numel;
    at->position += numel;
    at->next.index++;
    at->next.segment += is_last;
    at->next.begin = is_last ? 0 : part.end;
    return part;
}

/* Calls `work` for every chunk that has elements, in one parallel region. A task is the chunks
 * that start within one stretch of CHUNK_NUMEL positions, so tiny segments travel together. */
static void for_each_chunk(const cz_segment *segments, size_t n_segments, chunk_work *work,
                           const void *job)
{
    size_t numel = 0;
    for (size_t i = 0; i < n_segments; i++)
        numel += segments[i].numel;
    const size_t n_tasks = cz_divide_up(numel, CHUNK_NUMEL);

#pragma omp parallel if (n_tasks > 1)
    {
        const fenv_t callers_environment = cz_use_default_floats();
        cursor at = {0};
#pragma omp for schedule(monotonic : dynamic) nowait
        for (size_t task = 0; task < n_tasks; task++) {
            while (at.position < cz_min((task + 1) * CHUNK_NUMEL, numel)) {
                const bool is_ours = at.position >= task * CHUNK_NUMEL;
                const chunk part = take_chunk(&at, segments);
                if (is_ours && part.begin < part.end)
                    work(job, &segments[part.segment], &part);
            }
        }
        fesetenv(&callers_environment);
    }
}

typedef struct adamw_job {
    const cz_loops *loops;
    const cz_adamw *adamw;
} adamw_job;

/* A block that its tensor does not fill is updated in a copy, which zeros pad. */
static void update_last_block(const cz_loops *loops, const cz_update *update)
{
    const size_t index = update->numel / CZ_BLOCK_NUMEL;
    const size_t begin = index * CZ_BLOCK_NUMEL;
    const size_t numel = update->numel - begin;
    const cz_dtype dtype = update->weight_dtype;
    void *weights = cz_element(dtype == CZ_FP32 ? update->master : update->weight, dtype, begin);
    union {
        float floats[CZ_BLOCK_NUMEL];
        uint16_t halves[CZ_BLOCK_NUMEL];
    } grad_copy = {0}, weight_copy = {0};
    memcpy(&grad_copy, cz_element(update->grad, update->grad_dtype, begin),
           numel * cz_dtype_nbytes(update->grad_dtype));
    memcpy(&weight_copy, weights, numel * cz_dtype_nbytes(dtype));

    cz_update padded = *update;
    padded.grad = &grad_copy;
    padded.master = weight_copy.floats;
    padded.weight = weight_copy.halves;
    padded.blocks += index;
    padded.first_block += index;
    loops->adamw_blocks(&padded, 0, 1);
    memcpy(weights, &weight_copy, numel * cz_dtype_nbytes(dtype));
}

static void adamw_chunk(const void *argument, const cz_segment *segment, const chunk *part)
{
    const adamw_job *job = argument;
    const cz_update update = cz_prepare_update(job->adamw, segment);
    if (update.blocks) {
        job->loops->adamw_blocks(&update, part->begin / CZ_BLOCK_NUMEL, part->end / CZ_BLOCK_NUMEL);
        if (part->end % CZ_BLOCK_NUMEL != 0)
            update_last_block(job->loops, &update);
        return;
    }
    job->loops->adamw(&update, part->begin, part->vectors_end);
    cz_scalar_loops.adamw(&update, part->vectors_end, part->end);
}

static cz_status cpu_adamw(void *context, const cz_adamw *adamw, const cz_segment *segments,
                           size_t n_segments, cz_error *err)
{
    (void)err;
    for_each_chunk(segments, n_segments, adamw_chunk, &(adamw_job){context, adamw});
    return CZ_OK;
}

typedef struct squares_job {
    const cz_loops *loops;
    cz_dtype dtype;
    double *chunk_sums;
} squares_job;

/* In double precision no float's square overflows or vanishes, and neither does their sum. */
static void squares_chunk(const void *argument, const cz_segment *segment, const chunk *part)
{
    const squares_job *job = argument;
    double lanes[CZ_LANES] = {0};
    job->loops->add_squares(lanes, segment->grad, job->dtype, part->begin, part->vectors_end);

    float rest[CZ_LANES] = {0};
    cz_convert(rest, CZ_FP32, cz_element(segment->grad, job->dtype, part->vectors_end), job->dtype,
               part->end - part->vectors_end);
    job->loops->add_squares(lanes, rest, CZ_FP32, 0, CZ_LANES);

    double sum = 0;
    for (size_t i = 0; i < CZ_LANES; i++)
        sum += lanes[i];
    job->chunk_sums[part->index] = sum;
}

static cz_status cpu_sum_squares(void *context, cz_dtype grad_dtype, const cz_segment *segments,
                                 size_t n_segments, double *sums, cz_error *err)
{
    size_t n_chunks = 0;
    for (size_t i = 0; i < n_segments; i++)
        n_chunks += count_chunks(&segments[i]);
    squares_job job = {.loops = context, .dtype = grad_dtype};
    CZ_TRY(CZ_NEW(job.chunk_sums, n_chunks, err));
    for_each_chunk(segments, n_segments, squares_chunk, &job);

    const double *chunk_sum = job.chunk_sums;
    for (size_t i = 0; i < n_segments; i++) {
        double sum = 0;
        for (size_t n_left = count_chunks(&segments[i]); n_left > 0; n_left--)
            sum += *chunk_sum++;
        sums[i] = isnan(sum) ? NAN : sum;
    }
    free(job.chunk_sums);
    return CZ_OK;
}

typedef struct accumulate_job {
    const cz_loops *loops;
    cz_accumulation accumulation;
} accumulate_job;

static void accumulate_chunk(const void *argument, const cz_segment *segment, const chunk *part)
{
    (void)segment;
    const accumulate_job *job = argument;
    const cz_accumulation *a = &job->accumulation;
    if (!a->add && a->dst_dtype == a->src_dtype) {
        cz_convert(cz_element(a->dst, a->dst_dtype, part->begin), a->dst_dtype,
                   cz_element(a->src, a->src_dtype, part->begin), a->src_dtype,
                   part->end - part->begin);
        return;
    }
    job->loops->accumulate(a, part->begin, part->vectors_end);
    cz_scalar_loops.accumulate(a, part->vectors_end, part->end);
}

static cz_status cpu_accumulate(void *context, void *dst, cz_dtype dst_dtype, const void *src,
                                cz_dtype src_dtype, size_t numel, bool add, cz_error *err)
{
    (void)err;
    if (!add && dst_dtype == src_dtype && numel <= CHUNK_NUMEL) { /* Not worth a parallel region. */
        cz_convert(dst, dst_dtype, src, src_dtype, numel);
        return CZ_OK;
    }
    const accumulate_job job = {context, {dst, src, dst_dtype, src_dtype, add}};
    for_each_chunk(&(cz_segment){.numel = numel}, 1, accumulate_chunk, &job);
    return CZ_OK;
}

cz_optim_kernels cz_optim_cpu_kernels(cz_isa isa)
{
    static const cz_loops *const loops[CZ_ISA_COUNT] = {
        [CZ_ISA_SCALAR] = &cz_scalar_loops,
#if defined(__x86_64__)
        [CZ_ISA_AVX2] = &cz_avx2_loops,
        [CZ_ISA_AVX512] = &cz_avx512_loops,
#elif defined(__aarch64__)
        [CZ_ISA_NEON] = &cz_neon_loops,
#endif
    };
    assert(loops[isa]);
    return (cz_optim_kernels){
        .name = cz_isa_name(isa),
        .context = (void *)loops[isa],
        .adamw = cpu_adamw,
        .sum_squares = cpu_sum_squares,
        .accumulate = cpu_accumulate,
    };
}
