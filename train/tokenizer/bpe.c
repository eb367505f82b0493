#include "train/tokenizer/bpe.h"

#include <stdio.h>
#include <string.h>

#include "core/memory.h"
#include "core/numbers.h"
#include "train/tokenizer/definition.h"

#define MAX_WORD_NBYTES (64 * CZ_MIB)
#define NO_SYMBOL (-1)

#define CACHE_N_WORDS 32768
#define CACHED_WORD_NBYTES 22
#define CACHED_WORD_TOKENS 10

#define JOINS_LOG2 20

typedef struct merge {
    int32_t left;
    int32_t right;
    int32_t joined;
    uint32_t rank; /* From 1, the first to be applied. 0 in a free slot. */
} merge;

/* A token of the word at hand, in a list. One that was joined to its left neighbour has no id. */
typedef struct symbol {
    int32_t id;
    int32_t previous;
    int32_t next;
} symbol;

/* 64 bytes. A word replaces whichever had its slot. */
typedef struct cached_word {
    uint8_t nbytes;
    uint8_t n_tokens;
    char bytes[CACHED_WORD_NBYTES];
    int32_t ids[CACHED_WORD_TOKENS];
} cached_word;

struct cz_bpe {
    const cz_vocabulary *vocabulary;
    cz_bpe_options options;
    int32_t byte_ids[256]; /* The alphabet if it is byte-level, or else the fallback. */
    bool has_all_bytes;
    int32_t unknown_id;
    int32_t *character_ids;
    size_t character_limit;

    merge *merges; /* A hash table that is at most half full. */
    size_t n_slots;
    size_t n_merges;
    /* A bit for the hash of each two characters that meet in the middle of some merge. */
    uint8_t joins[(1 << JOINS_LOG2) / 8];
    cz_string joined_spelling;
};

struct cz_bpe_scratch {
    cached_word cache[CACHE_N_WORDS];
    cz_string spelling;
    symbol *symbols;
    int32_t n_symbols;
    size_t symbols_capacity;
    /* A binary min-heap of pairs that may be merged: the rank, then the place of the left one. */
    uint64_t *queue;
    size_t queue_length;
    size_t queue_capacity;
};

static void find_bytes(cz_bpe *bpe)
{
    bpe->has_all_bytes = true;
    for (unsigned byte = 0; byte < CZ_LENGTH(bpe->byte_ids); byte++) {
        char fallback[8];
        snprintf(fallback, sizeof fallback, "<0x%02X>", byte);
        const cz_spelling letter = cz_spell(cz_character_for_byte((unsigned char)byte));
        int32_t id = CZ_NO_TOKEN;
        if (bpe->options.is_byte_level)
            id = cz_vocabulary_id(bpe->vocabulary, letter.bytes);
        else if (bpe->options.byte_fallback)
            id = cz_vocabulary_id(bpe->vocabulary, fallback);
        bpe->byte_ids[byte] = id;
        bpe->has_all_bytes &= id != CZ_NO_TOKEN;
    }
}

static cz_status find_characters(cz_bpe *bpe, cz_error *err)
{
    size_t capacity = 0;
    for (int32_t id = 0; (size_t)id < bpe->vocabulary->id_limit; id++) {
        const char *spelling = cz_vocabulary_spelling(bpe->vocabulary, id);
        if (!spelling || strlen(spelling) != cz_character_nbytes(*spelling))
            continue;
        const size_t character = (size_t)cz_character_at(spelling);
        CZ_TRY(CZ_RESERVE(bpe->character_ids, capacity, character + 1, err));
        while (bpe->character_limit <= character)
            bpe->character_ids[bpe->character_limit++] = CZ_NO_TOKEN;
        bpe->character_ids[character] = cz_vocabulary_id(bpe->vocabulary, spelling);
    }
    return CZ_OK;
}

static int32_t character_id(const cz_bpe *bpe, int32_t character)
{
    return (size_t)character < bpe->character_limit ? bpe->character_ids[character] : CZ_NO_TOKEN;
}

/* The slot of a pair's rule, or the free one where it belongs. */
static merge *find_merge(const cz_bpe *bpe, int32_t left, int32_t right)
{
    const size_t mask = bpe->n_slots - 1;
    size_t index = cz_mix((uint64_t)left, (uint64_t)right) & mask;
    while (bpe->merges[index].rank != 0 &&
           (bpe->merges[index].left != left || bpe->merges[index].right != right))
        index = (index + 1) & mask;
    return &bpe->merges[index];
}

static cz_status grow_merges(cz_bpe *bpe, cz_error *err)
{
    merge *old = bpe->merges;
    const size_t n_old = bpe->n_slots;
    const size_t n_slots = cz_max(2 * n_old, 256);
    merge *merges = NULL;
    CZ_TRY(CZ_NEW(merges, n_slots, err));
    bpe->merges = merges;
    bpe->n_slots = n_slots;
    for (size_t i = 0; i < n_old; i++) {
        if (old[i].rank != 0)
            *find_merge(bpe, old[i].left, old[i].right) = old[i];
    }
    free(old);
    return CZ_OK;
}

static cz_status prepare(cz_bpe *bpe, cz_error *err)
{
    find_bytes(bpe);
    if (!bpe->options.is_byte_level)
        CZ_TRY(find_characters(bpe, err));
    else if (bpe->options.byte_fallback && !bpe->has_all_bytes)
        return cz_refuse_in_tokenizer("after ByteLevel, the option", "byte_fallback", err);
    const char *unknown = bpe->options.unknown;
    bpe->unknown_id = unknown ? cz_vocabulary_id(bpe->vocabulary, unknown) : CZ_NO_TOKEN;
    if (unknown && bpe->unknown_id == CZ_NO_TOKEN && !bpe->has_all_bytes)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "the unk_token \"%s\" is not in the vocabulary; save the tokenizer again",
                       unknown);
    return grow_merges(bpe, err);
}

cz_status cz_bpe_create(const cz_vocabulary *vocabulary, cz_bpe_options options, cz_bpe **out,
                        cz_error *err)
{
    *out = NULL;
    cz_bpe *bpe = NULL;
    CZ_TRY(CZ_NEW(bpe, 1, err));
    bpe->vocabulary = vocabulary;
    bpe->options = options;
    const cz_status status = prepare(bpe, err);
    if (status == CZ_OK)
        *out = bpe;
    else
        cz_bpe_free(bpe);
    return status;
}

void cz_bpe_free(cz_bpe *bpe)
{
    if (!bpe)
        return;
    free(bpe->joined_spelling.data);
    free(bpe->merges);
    free(bpe->character_ids);
    free(bpe);
}

void cz_bpe_scratch_free(cz_bpe_scratch *scratch)
{
    if (!scratch)
        return;
    free(scratch->queue);
    free(scratch->symbols);
    free(scratch->spelling.data);
    free(scratch);
}

static size_t join_bit(int32_t before, int32_t after)
{
    return ((uint64_t)before << 32 | (uint64_t)after) * 0x9e3779b97f4a7c15U >> (64 - JOINS_LOG2);
}

cz_status cz_bpe_add_merge(cz_bpe *bpe, const char *left, const char *right, cz_error *err)
{
    cz_string *joined = &bpe->joined_spelling;
    joined->length = 0;
    CZ_TRY(cz_string_append(joined, left, strlen(left), err));
    CZ_TRY(cz_string_append(joined, right, strlen(right), err));

    const char *spellings[] = {left, right, joined->data};
    int32_t ids[3];
    for (size_t i = 0; i < CZ_LENGTH(ids); i++) {
        ids[i] = *spellings[i] ? cz_vocabulary_id(bpe->vocabulary, spellings[i]) : CZ_NO_TOKEN;
        if (ids[i] == CZ_NO_TOKEN)
            return cz_fail(err, CZ_ERR_FORMAT,
                           "merging \"%s\" and \"%s\" needs the token \"%s\", which the vocabulary "
                           "lacks; take the merges and the vocabulary from one tokenizer",
                           left, right, spellings[i]);
    }
    if (2 * ++bpe->n_merges > bpe->n_slots)
        CZ_TRY(grow_merges(bpe, err));
    *find_merge(bpe, ids[0], ids[1]) = (merge){ids[0], ids[1], ids[2], (uint32_t)bpe->n_merges};
    const size_t bit = join_bit(cz_character_at(left + cz_previous_offset(left, strlen(left))),
                                cz_character_at(right));
    bpe->joins[bit / 8] |= (uint8_t)(1U << bit % 8);
    return CZ_OK;
}

/* Whether no merge can reach across a seam. The bytes of the fallback are spelt "<0x..>". */
static bool never_joins(const cz_bpe *bpe, cz_seam seam)
{
    const bool knows_before = character_id(bpe, seam.before) != CZ_NO_TOKEN;
    const bool knows_after = character_id(bpe, seam.after) != CZ_NO_TOKEN;
    if (!(knows_before && knows_after) && !bpe->has_all_bytes)
        return false;
    const size_t bit = join_bit(knows_before ? seam.before : '>', knows_after ? seam.after : '<');
    return !(bpe->joins[bit / 8] >> bit % 8 & 1);
}

bool cz_bpe_can_cut(const cz_bpe *bpe, cz_seam seam)
{
    return !bpe->options.is_byte_level && !bpe->options.ignore_merges && never_joins(bpe, seam);
}

static void queue_push(cz_bpe_scratch *s, uint64_t key)
{
    size_t hole = s->queue_length++;
    for (; hole > 0 && key < s->queue[(hole - 1) / 2]; hole = (hole - 1) / 2)
        s->queue[hole] = s->queue[(hole - 1) / 2];
    s->queue[hole] = key;
}

static uint64_t queue_pop(cz_bpe_scratch *s)
{
    uint64_t *queue = s->queue;
    const uint64_t least = queue[0];
    const size_t length = --s->queue_length;
    size_t hole = 0;
    for (size_t child = 1; child < length; child = 2 * hole + 1) {
        child += child + 1 < length && queue[child + 1] < queue[child];
        if (queue[length] <= queue[child])
            break;
        queue[hole] = queue[child];
        hole = child;
    }
    queue[hole] = queue[length];
    return least;
}

/* The rule for the symbol at `place` and the next, or NULL. */
static const merge *merge_at(const cz_bpe *bpe, const cz_bpe_scratch *s, int32_t place)
{
    if (place == NO_SYMBOL)
        return NULL;
    const symbol *left = &s->symbols[place];
    if (left->id == CZ_NO_TOKEN || left->next == NO_SYMBOL)
        return NULL;
    const merge *rule = find_merge(bpe, left->id, s->symbols[left->next].id);
    return rule->rank != 0 ? rule : NULL;
}

static void offer_pair(const cz_bpe *bpe, cz_bpe_scratch *s, int32_t place)
{
    const merge *rule = merge_at(bpe, s, place);
    if (rule)
        queue_push(s, (uint64_t)rule->rank << 32 | (uint64_t)place);
}

/* Applies the best rule, at its leftmost place, until none applies. */
static void merge_symbols(const cz_bpe *bpe, cz_bpe_scratch *s)
{
    for (int32_t place = 0; place < s->n_symbols; place++)
        offer_pair(bpe, s, place);
    while (s->queue_length > 0) {
        const uint64_t key = queue_pop(s);
        const int32_t place = (int32_t)(key & UINT32_MAX);
        const merge *rule = merge_at(bpe, s, place);
        if (!rule || rule->rank != key >> 32)
            continue; /* One of the two has been merged since. */
        symbol *left = &s->symbols[place];
        symbol *right = &s->symbols[left->next];
        left->id = rule->joined;
        left->next = right->next;
        right->id = CZ_NO_TOKEN;
        if (left->next != NO_SYMBOL)
            s->symbols[left->next].previous = place;
        offer_pair(bpe, s, left->previous);
        offer_pair(bpe, s, place);
    }
}

static void add_symbol(cz_bpe_scratch *s, int32_t id)
{
    s->symbols[s->n_symbols] = (symbol){id, s->n_symbols - 1, s->n_symbols + 1};
    s->n_symbols++;
}

static bool add_bytes(const cz_bpe *bpe, cz_bpe_scratch *s, const char *bytes, size_t nbytes)
{
    for (size_t i = 0; i < nbytes; i++) {
        if (bpe->byte_ids[(unsigned char)bytes[i]] == CZ_NO_TOKEN)
            return false;
    }
    for (size_t i = 0; i < nbytes; i++)
        add_symbol(s, bpe->byte_ids[(unsigned char)bytes[i]]);
    return true;
}

/* As in the library, an unknown token waits for the next known one, even past fallback bytes. */
static void list_symbols(const cz_bpe *bpe, cz_bpe_scratch *s, const char *word, size_t nbytes)
{
    const bool is_byte_level = bpe->options.is_byte_level;
    bool owes_unknown = false;
    s->n_symbols = 0;
    for (size_t i = 0, width; i < nbytes; i += width) {
        width = is_byte_level ? 1 : cz_character_nbytes(word[i]);
        const int32_t id = is_byte_level ? bpe->byte_ids[(unsigned char)word[i]]
                                         : character_id(bpe, cz_character_at(word + i));
        if (id == CZ_NO_TOKEN && add_bytes(bpe, s, word + i, width))
            continue;
        if (owes_unknown && (id != CZ_NO_TOKEN || !bpe->options.fuse_unknown))
            add_symbol(s, bpe->unknown_id);
        if (id != CZ_NO_TOKEN)
            add_symbol(s, id);
        owes_unknown = id == CZ_NO_TOKEN && bpe->unknown_id != CZ_NO_TOKEN;
    }
    if (owes_unknown)
        add_symbol(s, bpe->unknown_id);
}

/* The token that a word of bytes is as a whole, if that is to be preferred to merging. */
static cz_status find_whole_bytes(const cz_bpe *bpe, cz_bpe_scratch *s, const char *word,
                                  size_t nbytes, int32_t *id, cz_error *err)
{
    *id = CZ_NO_TOKEN;
    if (!bpe->options.is_byte_level || !bpe->options.ignore_merges ||
        nbytes > bpe->vocabulary->longest_nbytes)
        return CZ_OK;
    s->spelling.length = 0;
    for (size_t i = 0; i < nbytes; i++)
        CZ_TRY(
            cz_append_character(&s->spelling, cz_character_for_byte((unsigned char)word[i]), err));
    *id = cz_vocabulary_find(bpe->vocabulary, s->spelling.data, s->spelling.length);
    return CZ_OK;
}

static cz_status encode_afresh(const cz_bpe *bpe, cz_bpe_scratch *s, const char *word,
                               size_t nbytes, cz_token_list *tokens, cz_error *err)
{
    if (nbytes > MAX_WORD_NBYTES)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "the text has a word of %s, and the limit is %s; check that it is text",
                       cz_bytes_text((double)nbytes).text,
                       cz_bytes_text((double)MAX_WORD_NBYTES).text);
    int32_t whole;
    CZ_TRY(find_whole_bytes(bpe, s, word, nbytes, &whole, err));
    if (whole != CZ_NO_TOKEN)
        return cz_token_list_append(tokens, &whole, 1, err);
    CZ_TRY(CZ_RESERVE(s->symbols, s->symbols_capacity, nbytes, err));
    /* Each merge takes one pair off the queue and adds at most two. */
    CZ_TRY(CZ_RESERVE(s->queue, s->queue_capacity, 2 * nbytes, err));

    list_symbols(bpe, s, word, nbytes);
    if (s->n_symbols == 0)
        return CZ_OK;
    s->symbols[s->n_symbols - 1].next = NO_SYMBOL;
    merge_symbols(bpe, s);
    for (int32_t place = 0; place != NO_SYMBOL; place = s->symbols[place].next)
        CZ_TRY(cz_token_list_append(tokens, &s->symbols[place].id, 1, err));
    return CZ_OK;
}

static cz_status encode_cached(const cz_bpe *bpe, cz_bpe_scratch *s, const char *word,
                               size_t nbytes, cz_token_list *tokens, cz_error *err)
{
    if (nbytes > CACHED_WORD_NBYTES)
        return encode_afresh(bpe, s, word, nbytes, tokens, err);
    cached_word *cached = &s->cache[cz_hash_bytes(0, word, nbytes) % CACHE_N_WORDS];
    if (cached->nbytes == nbytes && memcmp(cached->bytes, word, nbytes) == 0)
        return cz_token_list_append(tokens, cached->ids, cached->n_tokens, err);

    const size_t first = tokens->count;
    CZ_TRY(encode_afresh(bpe, s, word, nbytes, tokens, err));
    const size_t n_tokens = tokens->count - first;
    if (n_tokens > 0 && n_tokens <= CACHED_WORD_TOKENS) {
        cached->nbytes = (uint8_t)nbytes;
        cached->n_tokens = (uint8_t)n_tokens;
        memcpy(cached->bytes, word, nbytes);
        memcpy(cached->ids, tokens->ids + first, n_tokens * sizeof *cached->ids);
    }
    return CZ_OK;
}

cz_status cz_bpe_encode(const cz_bpe *bpe, cz_bpe_scratch **scratch, const char *word,
                        size_t nbytes, cz_token_list *tokens, cz_error *err)
{
    if (!*scratch)
        CZ_TRY(CZ_NEW(*scratch, 1, err));
    if (bpe->options.is_byte_level)
        return encode_cached(bpe, *scratch, word, nbytes, tokens, err);
    const int32_t whole = bpe->options.ignore_merges
                              ? cz_vocabulary_find(bpe->vocabulary, word, nbytes)
                              : CZ_NO_TOKEN;
    if (whole != CZ_NO_TOKEN)
        return cz_token_list_append(tokens, &whole, 1, err);

    /* The word may be a whole text, but it falls into short parts that merge on their own. */
    size_t done = 0;
    cz_seam seam = {0};
    for (size_t i = 0; i < nbytes; i += cz_character_nbytes(word[i])) {
        seam = (cz_seam){seam.after, cz_character_at(word + i)};
        if (i > 0 && never_joins(bpe, seam)) {
            CZ_TRY(encode_cached(bpe, *scratch, word + done, i - done, tokens, err));
            done = i;
        }
    }
    return encode_cached(bpe, *scratch, word + done, nbytes - done, tokens, err);
}
