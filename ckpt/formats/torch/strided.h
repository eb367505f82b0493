/* Reads a tensor row by row, however its elements lie in its storage. */
#ifndef CZ_CKPT_FORMATS_TORCH_STRIDED_H
#define CZ_CKPT_FORMATS_TORCH_STRIDED_H

#include "ckpt/formats/torch/records.h"
#include "ckpt/formats/torch/tensor.h"

/* A run of one tensor's elements, gathered ahead of the reads that take them. */
typedef struct cz_tile cz_tile;

/* Whether reading a tensor, which has elements, needs no tile. */
bool cz_is_contiguous(const cz_torch_tensor *tensor);

/* Makes the tile if it needs one and `*tile` is NULL. */
cz_status cz_strided_read(cz_tile **tile, cz_records *records, const cz_torch_tensor *tensor,
                          size_t begin, size_t numel, void *dst, cz_error *err);
void cz_tile_free(cz_tile *tile); /* Accepts NULL. */

#endif
