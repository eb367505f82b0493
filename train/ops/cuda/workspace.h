/* How much device memory the ops work in. No CUDA header is needed here, so that a plan can be made
 * without the module.
 *
 * The workspace holds cuBLAS's memory, the memory for sums over the tokens, and then the scratch,
 * which each op uses from its start. An op cuts its work by its own sizes, never by the room that
 * it finds, so its bits do not depend on what was reserved before. */
#ifndef CZ_TRAIN_OPS_CUDA_WORKSPACE_H
#define CZ_TRAIN_OPS_CUDA_WORKSPACE_H

#include "core/numbers.h"
#include "train/ops/ops.h"

/* What NVIDIA recommends for Hopper, which wants the most. */
#define CZ_BLAS_NBYTES (32 * CZ_MIB)

/* Tensor cores run at full speed on lines that are multiples of this many elements. */
#define CZ_GEMM_MULTIPLE ((size_t)8)

/* A sum over the tokens has a block for each band of columns and slice of tokens. With several
 * slices it has at most so many, and keeps their partial results and a count for each band. */
#define CZ_BAND_COLUMNS ((size_t)64)
#define CZ_MAX_SLICED_BLOCKS ((size_t)1024)
#define CZ_COUNTS_NBYTES (CZ_MAX_SLICED_BLOCKS * sizeof(unsigned))
#define CZ_PARTIAL_SUMS_NBYTES (CZ_MAX_SLICED_BLOCKS * CZ_BAND_COLUMNS * sizeof(float))

#define CZ_FIXED_WORKSPACE_NBYTES (CZ_BLAS_NBYTES + CZ_COUNTS_NBYTES + CZ_PARTIAL_SUMS_NBYTES)

/* The distance between the lines of a matrix in the scratch, in elements: whole cache lines. */
size_t cz_line_stride(size_t width);

/* The blocks of a norm's backward that sums its parameters' gradients. Each leaves two lines. */
size_t cz_norm_blocks(size_t n_tokens, size_t width);

/* The blocks of the backward of a norm of heads. Each leaves a line. */
size_t cz_head_norm_blocks(size_t n_tokens);

#define CZ_N_EMBEDDINGS 3

/* One block sums at most so many of the tokens that use an entry of an embedding. */
#define CZ_PIECE_USES ((size_t)64)

/* What the backward needs for each embedding. */
size_t cz_embedding_backward_nbytes(size_t n_tokens, size_t width);

/* Whether fused attention takes such heads, on a GPU that has its instructions. */
bool cz_may_fuse(cz_dtype dtype, size_t head_width);

/* From so many tokens times heads, its large tiles still give each multiprocessor three blocks. */
#define CZ_MIN_LARGE_TILE_LINES ((size_t)384 * 128)

size_t cz_fused_attention_nbytes(size_t n_tokens, size_t n_heads);

/* The queries of each head whose scores tiled attention holds, or fewer if many share keys. */
#define CZ_TILE_QUERIES ((size_t)256)

/* How many that makes for the `n_sharing` query heads of one key head, in a padded row. */
size_t cz_tile_queries(size_t length, size_t n_sharing);

/* What it needs for one key head, with its query heads, of a row of `length` tokens. */
size_t cz_attention_head_nbytes(cz_dtype dtype, size_t length, size_t head_width, size_t n_sharing);

/* What it may use for all the heads that it takes together. One head always fits. */
size_t cz_attention_nbytes(cz_dtype dtype, const cz_op_sizes *sizes);

/* The most targets that the head takes at a time. `max_chunk` is cz_op_sizes'. */
size_t cz_head_chunk_limit(cz_dtype dtype, size_t width, size_t vocab_size, size_t max_chunk);

/* A gate with adapters works in square tiles. A block takes so many columns, and the tokens are
 * divided so that there are about so many blocks: two for each multiprocessor of an H100. */
#define CZ_GATE_TILE 64
#define CZ_GATE_COLUMNS 256
#define CZ_GATE_BLOCKS 264
#define CZ_MAX_GATE_RANK 16

/* cz_ops' `gate_adapts`. */
bool cz_gate_adapts(cz_dtype dtype, size_t width, size_t rank);
size_t cz_adapted_gate_nbytes(size_t n_tokens, size_t width);

size_t cz_workspace_nbytes(cz_dtype dtype, const cz_op_sizes *sizes);

#endif
