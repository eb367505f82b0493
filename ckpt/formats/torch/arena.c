#include "ckpt/formats/torch/arena.h"

#include <string.h>

#include "core/memory.h"
#include "core/numbers.h"

#define WORD_NBYTES 8

/* Under AddressSanitizer every piece is a block of its own, so that misuse shows. */
#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define IS_SANITIZED
#endif
#endif
#if defined(IS_SANITIZED) || defined(__SANITIZE_ADDRESS__)
#define MAX_SMALL_N_WORDS 0
#else
#define MAX_SMALL_N_WORDS CZ_ARENA_N_SIZES
#endif

#define SHARED_BLOCK_NBYTES (32 * CZ_KIB)

/* Its room follows it. */
typedef struct cz_arena_block {
    struct cz_arena_block *next;
    struct cz_arena_block *previous;
} block;

static size_t count_words(size_t nbytes)
{
    return cz_max(cz_divide_up(nbytes, WORD_NBYTES), 1);
}

static void *add_block(cz_arena *arena, size_t nbytes, cz_error *err)
{
    block *added = cz_calloc(sizeof(block) + nbytes, 1, err);
    if (!added)
        return NULL;
    added->next = arena->blocks;
    if (arena->blocks)
        arena->blocks->previous = added;
    arena->blocks = added;
    arena->nbytes += nbytes;
    return added + 1;
}

static void remove_block(cz_arena *arena, block *removed, size_t nbytes)
{
    if (removed->previous)
        removed->previous->next = removed->next;
    else
        arena->blocks = removed->next;
    if (removed->next)
        removed->next->previous = removed->previous;
    arena->nbytes -= nbytes;
    free(removed);
}

void *cz_arena_take(cz_arena *arena, size_t nbytes, cz_error *err)
{
    const size_t n_words = count_words(nbytes);
    if (n_words > MAX_SMALL_N_WORDS)
        return add_block(arena, nbytes, err);

    void *piece = arena->spares[n_words];
    if (piece) {
        memcpy(&arena->spares[n_words], piece, sizeof piece);
        return piece;
    }
    if (arena->n_left < n_words * WORD_NBYTES) {
        char *room = add_block(arena, SHARED_BLOCK_NBYTES, err);
        if (!room)
            return NULL;
        arena->next = room;
        arena->n_left = SHARED_BLOCK_NBYTES;
    }
    piece = arena->next;
    arena->next += n_words * WORD_NBYTES;
    arena->n_left -= n_words * WORD_NBYTES;
    return piece;
}

void cz_arena_give(cz_arena *arena, void *piece, size_t nbytes)
{
    if (!piece)
        return;
    const size_t n_words = count_words(nbytes);
    if (n_words > MAX_SMALL_N_WORDS) {
        remove_block(arena, (block *)piece - 1, nbytes);
        return;
    }
    memcpy(piece, &arena->spares[n_words], sizeof piece);
    arena->spares[n_words] = piece;
}

void cz_arena_clear(cz_arena *arena)
{
    while (arena->blocks) {
        block *next = arena->blocks->next;
        free(arena->blocks);
        arena->blocks = next;
    }
    *arena = (cz_arena){0};
}

char *cz_arena_text(cz_arena *arena, const char *text, size_t length, cz_error *err)
{
    char *copy = cz_arena_take(arena, length + 1, err);
    if (copy) {
        memcpy(copy, text, length);
        copy[length] = '\0';
    }
    return copy;
}
