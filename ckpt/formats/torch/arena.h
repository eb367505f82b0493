/* Memory for many small pieces that are freed together. A piece may also be given back early. */
#ifndef CZ_CKPT_FORMATS_TORCH_ARENA_H
#define CZ_CKPT_FORMATS_TORCH_ARENA_H

#include "core/error.h"

#define CZ_ARENA_N_SIZES 32

/* Start it zeroed. */
typedef struct cz_arena {
    struct cz_arena_block *blocks;
    char *next; /* The unused end of the block from which small pieces are cut. */
    size_t n_left;
    void *spares[CZ_ARENA_N_SIZES + 1]; /* Pieces that were given back, by their size in words. */
    size_t nbytes;                      /* Of all the blocks. */
} cz_arena;

/* Uninitialized room, aligned to 8 bytes. NULL, with `err` filled, on failure. */
void *cz_arena_take(cz_arena *arena, size_t nbytes, cz_error *err);
/* `nbytes` is what the piece was taken with. Accepts NULL. */
void cz_arena_give(cz_arena *arena, void *piece, size_t nbytes);
void cz_arena_clear(cz_arena *arena);

/* A NUL-terminated copy, which takes `length + 1` bytes. */
char *cz_arena_text(cz_arena *arena, const char *text, size_t length, cz_error *err);

#endif
