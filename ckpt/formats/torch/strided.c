#include "ckpt/formats/torch/strided.h"

#include <string.h>

#include "core/dtype.h"
#include "core/memory.h"
#include "core/numbers.h"

#define MAX_TILE_NBYTES (8 * CZ_MIB)
#define WINDOW_NBYTES (256 * CZ_KIB)
/* Reading this many unneeded bytes costs about as much as another read. */
#define MAX_GAP_NBYTES (4 * CZ_KIB)

struct cz_tile {
    cz_torch_tensor tensor;
    size_t begin;
    size_t end;
    char *data;
    size_t capacity;
    char window[WINDOW_NBYTES];
};

/* All three count elements. */
typedef struct axis {
    size_t length;
    size_t stride; /* In the storage. */
    size_t step;   /* In the tensor, row by row. */
} axis;

typedef struct box {
    size_t offset; /* In the storage. */
    size_t n_axes;
    axis axes[CZ_MAX_DIMS];
} box;

typedef struct gatherer {
    cz_records *records;
    size_t record;
    size_t width;
    char *window;
} gatherer;

void cz_tile_free(cz_tile *tile)
{
    if (tile)
        free(tile->data);
    free(tile);
}

/* The tensor with axes of length 1 dropped, and contiguous axes merged. */
static box simplify(const cz_torch_tensor *tensor)
{
    box whole = {.offset = tensor->offset};
    size_t step = cz_shape_numel(&tensor->shape);
    for (size_t i = 0; i < tensor->shape.n_dims; i++) {
        const size_t length = tensor->shape.dims[i];
        const size_t stride = tensor->strides[i];
        step /= length;
        if (length == 1)
            continue;
        axis *last = whole.n_axes > 0 ? &whole.axes[whole.n_axes - 1] : NULL;
        if (last && last->stride == length * stride)
            *last = (axis){last->length * length, stride, step};
        else
            whole.axes[whole.n_axes++] = (axis){length, stride, step};
    }
    return whole;
}

/* The elements of the storage from the first of a box to its last. */
static size_t extent_of(const axis *axes, size_t n_axes)
{
    size_t numel = 1;
    for (size_t i = 0; i < n_axes; i++)
        numel += (axes[i].length - 1) * axes[i].stride;
    return numel;
}

static inline void copy_line(char *dst, const char *src, axis line, size_t width)
{
    for (size_t i = 0; i < line.length; i++)
        memcpy(dst + i * line.step * width, src + i * line.stride * width, width);
}

/* NOLINTNEXTLINE(misc-no-recursion): once for each axis. */
static void scatter(char *dst, const char *src, const axis *axes, size_t n_axes, size_t width)
{
    const axis first = axes[0];
    if (n_axes > 1) {
        for (size_t i = 0; i < first.length; i++)
            scatter(dst + i * first.step * width, src + i * first.stride * width, axes + 1,
                    n_axes - 1, width);
    } else if (first.stride == 1 && first.step == 1) {
        memcpy(dst, src, first.length * width);
    } else if (width == 4) { /* A constant width turns each copy into one move. */
        copy_line(dst, src, first, 4);
    } else if (width == 2) {
        copy_line(dst, src, first, 2);
    } else {
        copy_line(dst, src, first, width);
    }
}

/* Reads as many slices along the first axis as fit in the window, and writes their elements in the
 * order of the tensor, which is the faster one. */
static cz_status gather_window(const gatherer *g, const axis *axes, size_t n_axes, size_t offset,
                               size_t n_slices, char *dst, cz_error *err)
{
    axis part[CZ_MAX_DIMS];
    memcpy(part, axes, n_axes * sizeof *axes);
    part[0].length = n_slices;
    CZ_TRY(cz_records_read(g->records, g->record, offset * g->width, g->window,
                           extent_of(part, n_axes) * g->width, err));
    scatter(dst, g->window, part, n_axes, g->width);
    return CZ_OK;
}

/* The axes come in the order of the storage: by falling stride. */
/* NOLINTNEXTLINE(misc-no-recursion): once for each axis. */
static cz_status gather(const gatherer *g, const axis *axes, size_t n_axes, size_t offset,
                        char *dst, cz_error *err)
{
    if (n_axes == 0)
        return cz_records_read(g->records, g->record, offset * g->width, dst, g->width, err);
    const axis first = axes[0];
    const size_t window_numel = WINDOW_NBYTES / g->width;
    const size_t slice_extent = extent_of(axes + 1, n_axes - 1);
    const bool fits = slice_extent <= window_numel;
    const bool is_dense = first.stride <= slice_extent + MAX_GAP_NBYTES / g->width;
    size_t n_slices = 1;
    if (fits && is_dense)
        n_slices =
            first.stride == 0 ? first.length : (window_numel - slice_extent) / first.stride + 1;

    for (size_t i = 0; i < first.length; i += n_slices) {
        const size_t at = offset + i * first.stride;
        char *to = dst + i * first.step * g->width;
        if (fits && is_dense)
            CZ_TRY(gather_window(g, axes, n_axes, at, cz_min(n_slices, first.length - i), to, err));
        else
            CZ_TRY(gather(g, axes + 1, n_axes - 1, at, to, err));
    }
    return CZ_OK;
}

static int compare_strides(const void *a, const void *b)
{
    const size_t left = ((const axis *)a)->stride;
    const size_t right = ((const axis *)b)->stride;
    return (left < right) - (left > right);
}

/* Narrows a tensor to a run of at most `max_numel` elements that holds element `index`. */
static box cut_run(const box *whole, size_t index, size_t max_numel, size_t *begin, size_t *end)
{
    box run = {.offset = whole->offset};
    for (size_t i = 0; i < whole->n_axes; i++) {
        axis along = whole->axes[i];
        if (run.n_axes == 0) {
            const size_t coordinate = index / along.step % along.length;
            run.offset += coordinate * along.stride;
            if (along.step > max_numel)
                continue;
            along.length = cz_min(along.length - coordinate, max_numel / along.step);
            *begin = index - index % along.step;
            *end = *begin + along.length * along.step;
        }
        run.axes[run.n_axes++] = along;
    }
    return run;
}

/* Gathers ahead only for a reader that goes on where the tile ended. */
static cz_status fill_tile(cz_tile *tile, cz_records *records, const cz_torch_tensor *tensor,
                           size_t index, size_t n_wanted, cz_error *err)
{
    const size_t width = cz_dtype_nbytes(tensor->dtype);
    const bool goes_on = index == tile->end && cz_torch_is_same(&tile->tensor, tensor);
    const size_t max_numel = cz_min(MAX_TILE_NBYTES / width, goes_on ? SIZE_MAX : n_wanted);
    const box whole = simplify(tensor);
    size_t begin = 0;
    size_t end = 0;
    box run = cut_run(&whole, index, max_numel, &begin, &end);
    qsort(run.axes, run.n_axes, sizeof run.axes[0], compare_strides);

    tile->begin = tile->end = 0;
    if (tile->capacity < (end - begin) * width) {
        free(tile->data);
        tile->capacity = 0;
        CZ_TRY(CZ_NEW(tile->data, (end - begin) * width, err));
        tile->capacity = (end - begin) * width;
    }
    const gatherer g = {records, tensor->storage, width, tile->window};
    CZ_TRY(gather(&g, run.axes, run.n_axes, run.offset, tile->data, err));
    tile->tensor = *tensor;
    tile->begin = begin;
    tile->end = end;
    return CZ_OK;
}

bool cz_is_contiguous(const cz_torch_tensor *tensor)
{
    const box whole = simplify(tensor);
    return whole.n_axes == 0 || (whole.n_axes == 1 && whole.axes[0].stride == 1);
}

cz_status cz_strided_read(cz_tile **tile, cz_records *records, const cz_torch_tensor *tensor,
                          size_t begin, size_t numel, void *dst, cz_error *err)
{
    if (numel == 0)
        return CZ_OK;
    const size_t width = cz_dtype_nbytes(tensor->dtype);
    if (cz_is_contiguous(tensor))
        return cz_records_read(records, tensor->storage, (tensor->offset + begin) * width, dst,
                               numel * width, err);

    if (!*tile)
        CZ_TRY(CZ_NEW(*tile, 1, err));
    cz_tile *held = *tile;
    for (size_t index = begin, end = begin + numel; index < end;) {
        if (index < held->begin || index >= held->end || !cz_torch_is_same(&held->tensor, tensor))
            CZ_TRY(fill_tile(held, records, tensor, index, end - index, err));
        const size_t count = cz_min(end, held->end) - index;
        memcpy((char *)dst + (index - begin) * width, held->data + (index - held->begin) * width,
               count * width);
        index += count;
    }
    return CZ_OK;
}
