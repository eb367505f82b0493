#include "train/ops/cpu/gemm.h"

#include <assert.h>

/* Each tile reads its operands anew, so large tiles waste least; these still fit the caches. */
#define MAX_TILE_ROWS ((size_t)1024)
#define MAX_TILE_COLUMNS ((size_t)1024)
#define MAX_PANEL_DEPTH ((size_t)384)
#define MAX_OWN_ROWS ((size_t)384)
#define TILE_STEP ((size_t)16)      /* The floats in a cache line, and in the widest vector. */
#define MIN_SPLIT_SIDE ((size_t)64) /* A shorter side is not cut for the sake of more threads. */

#define TILE_NUMEL (MAX_TILE_ROWS * MAX_TILE_COLUMNS)
#define A_PANEL_NUMEL ((MAX_TILE_ROWS + TILE_STEP) * (MAX_PANEL_DEPTH + TILE_STEP))
#define B_PANEL_NUMEL ((MAX_PANEL_DEPTH + TILE_STEP) * (MAX_TILE_COLUMNS + TILE_STEP))

typedef struct tiled_gemm {
    const cz_cpu *cpu;
    const cz_term *terms;
    size_t n_terms;
    size_t tile_rows;
    size_t tile_columns;
    cz_gemm_sink *sink;
    const void *sink_job;
} tiled_gemm;

size_t cz_cpu_gemm_scratch_numel(void)
{
    return TILE_NUMEL + A_PANEL_NUMEL + B_PANEL_NUMEL;
}

static size_t slice_size(size_t total, size_t n_slices)
{
    return cz_round_up(cz_divide_up(total, n_slices), TILE_STEP);
}

/* Takes the largest tiles that leave no thread idle for long. */
static void choose_tiles(tiled_gemm *tiled)
{
    const cz_cpu_gemm_args *gemm = &tiled->terms[0].gemm;
    const size_t n_threads = tiled->cpu->n_workers;
    size_t n_down = cz_divide_up(gemm->m, MAX_TILE_ROWS);
    size_t n_across = cz_divide_up(gemm->n, MAX_TILE_COLUMNS);
    for (;;) {
        tiled->tile_rows = slice_size(gemm->m, n_down);
        tiled->tile_columns = slice_size(gemm->n, n_across);
        const size_t n_tiles = n_down * n_across;
        const size_t n_idle_threads = cz_round_up(n_tiles, n_threads) - n_tiles;
        if (16 * n_idle_threads <= n_tiles ||
            cz_max(tiled->tile_rows, tiled->tile_columns) < MIN_SPLIT_SIDE)
            break;
        if (tiled->tile_rows > tiled->tile_columns)
            n_down++;
        else
            n_across++;
    }
}

/* The operand from (row, column) on. */
static cz_operand from(cz_operand operand, size_t row, size_t column)
{
    const size_t offset =
        operand.transposed ? column * operand.stride + row : row * operand.stride + column;
    operand.data = cz_element(operand.data, operand.dtype, offset);
    return operand;
}

/* Lines that lie a multiple of 1 KiB apart compete for a few sets of the cache. That halves the
 * speed of a small tile with a transposed left side, whose operands oneDNN reads where they lie. */
static bool is_crowded(size_t stride)
{
    return stride % (CZ_KIB / sizeof(float)) == 0;
}

/* Copies an operand of [n_rows, n_columns] into `panel`, in fp32. */
static cz_operand copy_panel(const cz_cpu *cpu, cz_operand operand, size_t n_rows, size_t n_columns,
                             float *panel)
{
    const size_t n_lines = operand.transposed ? n_columns : n_rows;
    const size_t length = operand.transposed ? n_rows : n_columns;
    const size_t stride = is_crowded(length) ? length + TILE_STEP : length;
    for (size_t i = 0; i < n_lines; i++) {
        const void *line = cz_element(operand.data, operand.dtype, i * operand.stride);
        cpu->vector->load(panel + i * stride, line, operand.dtype, length);
    }
    return (cz_operand){panel, CZ_FP32, stride, operand.transposed};
}

static bool drops(const cz_term *term, cz_dropped matrix)
{
    return term->dropout.rate > 0 && term->dropped == matrix;
}

/* Applies a term's dropout to a block of one of its matrices. */
static void drop_block(const cz_cpu *cpu, const cz_term *term, cz_slice rows, cz_slice columns,
                       float *block, size_t stride)
{
    for (size_t row = rows.begin; row < rows.end; row++, block += stride)
        cz_cpu_drop(cpu, term->dropout, term->seeds[row], 0, block, columns.begin,
                    columns.end - columns.begin);
}

/* `block` is those rows and columns of an operand. */
static cz_operand drop_into_panel(const cz_cpu *cpu, const cz_term *term, cz_operand block,
                                  cz_slice rows, cz_slice columns, float *panel)
{
    assert(!block.transposed);
    block = copy_panel(cpu, block, rows.end - rows.begin, columns.end - columns.begin, panel);
    drop_block(cpu, term, rows, columns, panel, block.stride);
    return block;
}

static float *a_panel_of(const cz_cpu_thread *worker)
{
    return worker->scratch + TILE_NUMEL;
}

static float *b_panel_of(const cz_cpu_thread *worker)
{
    return a_panel_of(worker) + A_PANEL_NUMEL;
}

/* oneDNN is as fast with more rows, and faster with a result as narrow as an adapter's. */
static bool suits_own_matmul(const cz_cpu_gemm_args *gemm)
{
    return gemm->m <= MAX_OWN_ROWS && gemm->n >= CZ_BAND_WIDTH && gemm->k % 2 == 0 &&
           !gemm->a.transposed;
}

/* A side that is in its panel already is never copied again: it is fp32, and not crowded. */
static cz_status multiply_panels(const cz_cpu *cpu, cz_cpu_gemm_args panels, bool add,
                                 cz_cpu_thread *worker, cz_error *err)
{
    float *tile = worker->scratch;
    if (panels.a.dtype == CZ_BF16 && panels.b.dtype == CZ_BF16) {
        if (cpu->own_matmul && suits_own_matmul(&panels)) {
            cpu->own_matmul(&panels, 1, tile, add, b_panel_of(worker));
            return CZ_OK;
        }
        const cz_status status = cz_matmul_run(worker->matmul, &panels, tile, add, err);
        if (status != CZ_ERR_UNSUPPORTED)
            return status;
    }
    if (panels.a.dtype != CZ_FP32 || (panels.a.transposed && is_crowded(panels.a.stride)))
        panels.a = copy_panel(cpu, panels.a, panels.m, panels.k, a_panel_of(worker));
    if (panels.b.dtype != CZ_FP32 || (panels.a.transposed && is_crowded(panels.b.stride)))
        panels.b = copy_panel(cpu, panels.b, panels.k, panels.n, b_panel_of(worker));
    return cz_matmul_run(worker->matmul, &panels, tile, add, err);
}

/* Writes those rows and columns of a term to the worker's tile, or adds them. */
static cz_status compute_term(const cz_cpu *cpu, const cz_term *term, cz_slice rows,
                              cz_slice columns, bool add, cz_cpu_thread *worker, cz_error *err)
{
    const cz_cpu_gemm_args *gemm = &term->gemm;
    const size_t panel_depth = slice_size(gemm->k, cz_divide_up(gemm->k, MAX_PANEL_DEPTH));
    for (size_t i = 0; i < cz_divide_up(gemm->k, panel_depth); i++) {
        const cz_slice depths = cz_slice_of(gemm->k, panel_depth, i);
        cz_cpu_gemm_args panels = {
            .m = rows.end - rows.begin,
            .n = columns.end - columns.begin,
            .k = depths.end - depths.begin,
            .a = from(gemm->a, rows.begin, depths.begin),
            .b = from(gemm->b, depths.begin, columns.begin),
        };
        if (drops(term, CZ_DROPPED_A))
            panels.a = drop_into_panel(cpu, term, panels.a, rows, depths, a_panel_of(worker));
        if (drops(term, CZ_DROPPED_B))
            panels.b = drop_into_panel(cpu, term, panels.b, depths, columns, b_panel_of(worker));
        CZ_TRY(multiply_panels(cpu, panels, add || i > 0, worker, err));
    }
    if (drops(term, CZ_DROPPED_RESULT)) {
        assert(!add);
        drop_block(cpu, term, rows, columns, worker->scratch, columns.end - columns.begin);
    }
    return CZ_OK;
}

static cz_status compute_tile(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    const tiled_gemm *tiled = job;
    const cz_cpu_gemm_args *gemm = &tiled->terms[0].gemm;
    const size_t n_across = cz_divide_up(gemm->n, tiled->tile_columns);
    const cz_slice rows = cz_slice_of(gemm->m, tiled->tile_rows, index / n_across);
    const cz_slice columns = cz_slice_of(gemm->n, tiled->tile_columns, index % n_across);
    const size_t width = columns.end - columns.begin;

    for (size_t i = 0; i < tiled->n_terms; i++)
        CZ_TRY(compute_term(tiled->cpu, &tiled->terms[i], rows, columns, i > 0, worker, err));
    for (size_t row = rows.begin; row < rows.end; row++) {
        float *sums = worker->scratch + (row - rows.begin) * width;
        tiled->sink(tiled->sink_job, row, columns.begin, sums, width);
    }
    return CZ_OK;
}

cz_status cz_cpu_sum(cz_cpu *cpu, const cz_term *terms, size_t n_terms, cz_gemm_sink *sink,
                     const void *job, cz_error *err)
{
    const cz_cpu_gemm_args *gemm = &terms[0].gemm;
    tiled_gemm tiled = {
        .cpu = cpu, .terms = terms, .n_terms = n_terms, .sink = sink, .sink_job = job};
    choose_tiles(&tiled);
    const size_t n_tiles =
        cz_divide_up(gemm->m, tiled.tile_rows) * cz_divide_up(gemm->n, tiled.tile_columns);
    return cz_cpu_run(cpu, compute_tile, &tiled, n_tiles, err);
}

typedef struct destination {
    const cz_vector_kernels *vector;
    void *data;
    cz_dtype dtype;
    size_t stride;
    bool add;
} destination;

static void store_sums(const void *job, size_t row, size_t column, float *sums, size_t n)
{
    const destination *out = job;
    void *dst = cz_element(out->data, out->dtype, row * out->stride + column);
    if (out->add)
        out->vector->add(sums, dst, out->dtype, n);
    out->vector->store(dst, out->dtype, sums, n);
}

cz_status cz_cpu_sum_into(cz_cpu *cpu, const cz_term *terms, size_t n_terms, void *out,
                          cz_dtype dtype, size_t stride, bool add, cz_error *err)
{
    const destination job = {cpu->vector, out, dtype, stride, add};
    return cz_cpu_sum(cpu, terms, n_terms, store_sums, &job, err);
}

cz_status cz_cpu_gemm(cz_cpu *cpu, const cz_cpu_gemm_args *gemm, cz_gemm_sink *sink,
                      const void *job, cz_error *err)
{
    return cz_cpu_sum(cpu, &(cz_term){.gemm = *gemm}, 1, sink, job, err);
}

cz_status cz_cpu_gemm_into(cz_cpu *cpu, const cz_cpu_gemm_args *gemm, void *out, cz_dtype dtype,
                           size_t stride, bool add, cz_error *err)
{
    return cz_cpu_sum_into(cpu, &(cz_term){.gemm = *gemm}, 1, out, dtype, stride, add, err);
}
