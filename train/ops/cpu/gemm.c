#include "train/ops/cpu/gemm.h"

#include <assert.h>

#define TILE_STEP ((size_t)16) /* The floats in a cache line, and in the widest vector. */

/* The largest tile, and how much of `k` a panel of its operands takes. */
typedef struct limits {
    size_t n_rows;
    size_t n_columns;
    size_t depth;
} limits;

/* Each tile reads its operands anew, so large tiles waste least; these still fit the caches. */
static const limits for_onednn = {1024, 1024, 384};
static const limits for_own = {512, 2048, 3072};

typedef struct tiled_gemm {
    const cz_cpu *cpu;
    const cz_term *terms;
    size_t n_terms;
    cz_gemm_sink *sink;
    const void *sink_job;
    bool is_own;                  /* The terms go to the context's own matmul, and not to oneDNN. */
    const cz_gemm_result *direct; /* If set, the last panel's matmul does the sink's work. */
    size_t n_down;
    size_t n_across;
} tiled_gemm;

/* A tile whose sums are being made in its worker's scratch. */
typedef struct tile {
    const tiled_gemm *tiled;
    cz_cpu_thread *worker;
    cz_slice rows;
    cz_slice columns;
    bool has_sums; /* Of earlier panels. */
} tile;

static size_t tile_numel(void)
{
    return cz_max(for_onednn.n_rows * for_onednn.n_columns, for_own.n_rows * for_own.n_columns);
}

/* Of an operand that is copied for oneDNN. */
static size_t panel_numel(size_t width)
{
    return (width + TILE_STEP) * (for_onednn.depth + TILE_STEP);
}

size_t cz_cpu_gemm_scratch_numel(void)
{
    const size_t panels_numel = panel_numel(for_onednn.n_rows) + panel_numel(for_onednn.n_columns);
    return tile_numel() +
           cz_max(panels_numel, cz_matmul_avx512_room(for_own.n_rows, for_own.depth));
}

static const limits *limits_of(const tiled_gemm *tiled)
{
    return tiled->is_own ? &for_own : &for_onednn;
}

/* Cuts `total` at multiples of `step` into slices that are as even as can be, the longer first. */
static cz_slice even_slice(size_t total, size_t step, size_t n_slices, size_t index)
{
    const size_t n_steps = cz_divide_up(total, step);
    const size_t least = n_steps / n_slices;
    const size_t n_longer = n_steps % n_slices;
    const size_t begin = index * least + cz_min(index, n_longer);
    const size_t end = begin + least + (index < n_longer ? 1 : 0);
    return (cz_slice){begin * step, cz_min(end * step, total)};
}

/* Takes the largest tiles that leave no thread idle for long. A side within a band's width is not
 * cut. */
static void choose_tiles(tiled_gemm *tiled)
{
    const cz_cpu_gemm_args *gemm = &tiled->terms[0].gemm;
    tiled->n_down = cz_divide_up(gemm->m, limits_of(tiled)->n_rows);
    tiled->n_across = cz_divide_up(gemm->n, limits_of(tiled)->n_columns);
    for (;;) {
        const size_t n_rows = cz_divide_up(gemm->m, tiled->n_down);
        const size_t n_columns = cz_divide_up(gemm->n, tiled->n_across);
        const size_t n_tiles = tiled->n_down * tiled->n_across;
        const size_t n_idle_threads = cz_round_up(n_tiles, tiled->cpu->n_workers) - n_tiles;
        if (16 * n_idle_threads <= n_tiles || cz_max(n_rows, n_columns) <= CZ_BAND_WIDTH)
            break;
        if (n_rows > n_columns)
            tiled->n_down++;
        else
            tiled->n_across++;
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
    return worker->scratch + tile_numel();
}

static float *b_panel_of(const cz_cpu_thread *worker)
{
    return a_panel_of(worker) + panel_numel(for_onednn.n_rows);
}

/* A side that is in its panel already is never copied again: it is fp32, and not crowded. */
static cz_status multiply_with_onednn(const tile *at, cz_cpu_gemm_args panels, cz_error *err)
{
    const cz_cpu *cpu = at->tiled->cpu;
    const cz_cpu_thread *worker = at->worker;
    if (panels.a.dtype == CZ_BF16 && panels.b.dtype == CZ_BF16) {
        const cz_status status =
            cz_matmul_run(worker->matmul, &panels, worker->scratch, at->has_sums, err);
        if (status != CZ_ERR_UNSUPPORTED)
            return status;
    }
    if (panels.a.dtype != CZ_FP32 || (panels.a.transposed && is_crowded(panels.a.stride)))
        panels.a = copy_panel(cpu, panels.a, panels.m, panels.k, a_panel_of(worker));
    if (panels.b.dtype != CZ_FP32 || (panels.a.transposed && is_crowded(panels.b.stride)))
        panels.b = copy_panel(cpu, panels.b, panels.k, panels.n, b_panel_of(worker));
    return cz_matmul_run(worker->matmul, &panels, worker->scratch, at->has_sums, err);
}

static bool suit_own_matmul(const cz_cpu *cpu, const cz_term *terms, size_t n_terms)
{
    for (const cz_term *term = terms; term < terms + n_terms; term++) {
        if (term->gemm.a.dtype != CZ_BF16 || term->gemm.b.dtype != CZ_BF16 ||
            drops(term, CZ_DROPPED_A) || drops(term, CZ_DROPPED_B))
            return false;
    }
    return cpu->own_matmul != NULL;
}

static void multiply_with_own(const tile *at, const cz_cpu_gemm_args *panels, bool is_last)
{
    const tiled_gemm *tiled = at->tiled;
    float *sums = at->worker->scratch;
    cz_gemm_result out = {sums, CZ_FP32, panels->n, false};
    if (is_last && tiled->direct) {
        out = *tiled->direct;
        out.data = cz_element(out.data, out.dtype, at->rows.begin * out.stride + at->columns.begin);
    }
    tiled->cpu->own_matmul(panels, 1, at->has_sums ? sums : NULL, out, a_panel_of(at->worker));
}

static cz_status add_term(tile *at, const cz_term *term, bool is_last, cz_error *err)
{
    const cz_cpu *cpu = at->tiled->cpu;
    const cz_cpu_gemm_args *gemm = &term->gemm;
    const cz_slice rows = at->rows;
    const cz_slice columns = at->columns;
    const size_t n_panels = cz_divide_up(gemm->k, limits_of(at->tiled)->depth);
    assert(!at->has_sums || !drops(term, CZ_DROPPED_RESULT));

    for (size_t i = 0; i < n_panels; i++) {
        const cz_slice depths = even_slice(gemm->k, 2 * TILE_STEP, n_panels, i);
        cz_cpu_gemm_args panels = {
            .m = rows.end - rows.begin,
            .n = columns.end - columns.begin,
            .k = depths.end - depths.begin,
            .a = from(gemm->a, rows.begin, depths.begin),
            .b = from(gemm->b, depths.begin, columns.begin),
        };
        if (drops(term, CZ_DROPPED_A))
            panels.a = drop_into_panel(cpu, term, panels.a, rows, depths, a_panel_of(at->worker));
        if (drops(term, CZ_DROPPED_B))
            panels.b =
                drop_into_panel(cpu, term, panels.b, depths, columns, b_panel_of(at->worker));
        if (at->tiled->is_own)
            multiply_with_own(at, &panels, is_last && i + 1 == n_panels);
        else
            CZ_TRY(multiply_with_onednn(at, panels, err));
        at->has_sums = true;
    }
    if (drops(term, CZ_DROPPED_RESULT))
        drop_block(cpu, term, rows, columns, at->worker->scratch, columns.end - columns.begin);
    return CZ_OK;
}

static cz_status compute_tile(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    const tiled_gemm *tiled = job;
    const cz_cpu_gemm_args *gemm = &tiled->terms[0].gemm;
    tile at = {
        .tiled = tiled,
        .worker = worker,
        .rows = even_slice(gemm->m, TILE_STEP, tiled->n_down, index / tiled->n_across),
        .columns = even_slice(gemm->n, CZ_BAND_WIDTH, tiled->n_across, index % tiled->n_across),
    };
    for (size_t i = 0; i < tiled->n_terms; i++)
        CZ_TRY(add_term(&at, &tiled->terms[i], i + 1 == tiled->n_terms, err));
    if (tiled->direct)
        return CZ_OK;

    const size_t width = at.columns.end - at.columns.begin;
    for (size_t row = at.rows.begin; row < at.rows.end; row++) {
        float *sums = worker->scratch + (row - at.rows.begin) * width;
        tiled->sink(tiled->sink_job, row, at.columns.begin, sums, width);
    }
    return CZ_OK;
}

static cz_status compute_tiles(cz_cpu *cpu, tiled_gemm *tiled, cz_error *err)
{
    choose_tiles(tiled);
    return cz_cpu_run(cpu, compute_tile, tiled, tiled->n_down * tiled->n_across, err);
}

cz_status cz_cpu_sum(cz_cpu *cpu, const cz_term *terms, size_t n_terms, cz_gemm_sink *sink,
                     const void *job, cz_error *err)
{
    tiled_gemm tiled = {.cpu = cpu,
                        .terms = terms,
                        .n_terms = n_terms,
                        .sink = sink,
                        .sink_job = job,
                        .is_own = suit_own_matmul(cpu, terms, n_terms)};
    return compute_tiles(cpu, &tiled, err);
}

typedef struct store_job {
    const cz_vector_kernels *vector;
    cz_gemm_result out;
} store_job;

static void store_sums(const void *job, size_t row, size_t column, float *sums, size_t n)
{
    const store_job *store = job;
    const cz_gemm_result *out = &store->out;
    void *dst = cz_element(out->data, out->dtype, row * out->stride + column);
    if (out->add)
        store->vector->add(sums, dst, out->dtype, n);
    store->vector->store(dst, out->dtype, sums, n);
}

cz_status cz_cpu_sum_into(cz_cpu *cpu, const cz_term *terms, size_t n_terms, void *out,
                          cz_dtype dtype, size_t stride, bool add, cz_error *err)
{
    const store_job job = {cpu->vector, {out, dtype, stride, add}};
    if (!suit_own_matmul(cpu, terms, n_terms) || drops(&terms[n_terms - 1], CZ_DROPPED_RESULT) ||
        dtype == CZ_FP16)
        return cz_cpu_sum(cpu, terms, n_terms, store_sums, &job, err);
    tiled_gemm tiled = {
        .cpu = cpu, .terms = terms, .n_terms = n_terms, .is_own = true, .direct = &job.out};
    return compute_tiles(cpu, &tiled, err);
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
