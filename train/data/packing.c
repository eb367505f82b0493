#include "train/data/packing.h"

#include <stdlib.h>
#include <string.h>

#include "core/numbers.h"
#include "train/data/row_reader.h"

/* Plain text that the tokenizer has found no place to divide. */
#define MAX_UNDIVIDED_NBYTES (128 * CZ_MIB)

/* Finds the special tokens that the tokenizer puts around a text, by wrapping a dummy token. */
static cz_status find_wrapping(const cz_tokenizer *tokenizer, cz_packer *packer, cz_error *err)
{
    int32_t marker = INT32_MAX;
    const cz_token_list text = {.ids = &marker, .count = 1};
    cz_wrapped wrapped = {0};
    const size_t n_tokens = cz_tokenizer_n_wrapping(tokenizer, false) + 1;
    cz_status status = cz_tokenizer_wrap(tokenizer, &text, NULL, n_tokens, &wrapped, err);
    cz_token_list *side = &packer->before;
    for (size_t i = 0; status == CZ_OK && i < wrapped.tokens.count; i++) {
        if (wrapped.tokens.ids[i] == marker)
            side = &packer->after;
        else
            status = cz_token_list_append(side, &wrapped.tokens.ids[i], 1, err);
    }
    free(wrapped.types.ids);
    free(wrapped.tokens.ids);
    return status;
}

cz_status cz_packer_open(cz_loader *l, cz_packer *packer, cz_error *err)
{
    CZ_TRY(cz_loader_need_tokenizer(l, err));
    const bool is_pair = cz_task_predicts_label(l->columns.task) && l->columns.inputs[1];
    const size_t n_wrapping = cz_tokenizer_n_wrapping(l->tokenizer, is_pair);
    if (l->block_tokens <= n_wrapping)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "--max_seq_length is %zu, and a row has %zu special tokens; raise it",
                       l->block_tokens, n_wrapping);
    CZ_TRY(find_wrapping(l->tokenizer, packer, err));
    CZ_TRY(cz_loader_check_ids(l, &packer->before, err));
    return cz_loader_check_ids(l, &packer->after, err);
}

void cz_packer_clear(cz_packer *packer)
{
    free(packer->block.ids);
    free(packer->tokens.ids);
    free(packer->after.ids);
    free(packer->before.ids);
    *packer = (cz_packer){0};
}

static cz_status add_block(cz_loader *l, cz_packer *packer, const int32_t *ids, size_t count,
                           cz_error *err)
{
    if (count < l->block_tokens) {
        cz_token_list *block = &packer->block;
        block->count = 0;
        CZ_TRY(cz_token_list_append(block, packer->before.ids, packer->before.count, err));
        CZ_TRY(cz_token_list_append(block, ids, count, err));
        CZ_TRY(cz_token_list_append(block, packer->after.ids, packer->after.count, err));
        ids = block->ids;
    }
    return cz_loader_add(l, &(cz_example){.tokens = ids, .n_tokens = l->block_tokens}, err);
}

cz_status cz_packer_add(cz_loader *l, cz_packer *packer, const cz_token_list *tokens, cz_error *err)
{
    cz_token_list *held = &packer->tokens;
    CZ_TRY(cz_loader_check_ids(l, tokens, err));
    CZ_TRY(cz_token_list_append(held, tokens->ids, tokens->count, err));
    const size_t n_wrapping = cz_task_predicts_masked_tokens(l->columns.task)
                                  ? packer->before.count + packer->after.count
                                  : 0;
    const size_t count = l->block_tokens - n_wrapping;
    size_t done = 0;
    for (; held->count - done >= count && cz_loader_room(l) > 0; done += count)
        CZ_TRY(add_block(l, packer, held->ids + done, count, err));
    held->count -= done;
    if (done > 0)
        memmove(held->ids, held->ids + done, held->count * sizeof *held->ids);
    l->n_tail_tokens = cz_loader_room(l) > 0 ? held->count : 0;
    return CZ_OK;
}

/* Plain text */

typedef struct plain_text {
    cz_packer packer;
    cz_string text; /* Read, but not yet tokenized. */
    cz_token_list tokens;
    cz_piece_place place;
} plain_text;

static cz_status add_piece(cz_loader *l, plain_text *p, cz_error *err)
{
    size_t used_nbytes = 0;
    p->tokens.count = 0;
    const cz_text piece = {p->text.data ? p->text.data : "", p->text.length};
    CZ_TRY(cz_tokenizer_encode_piece(l->tokenizer, piece, p->place, &used_nbytes, &p->tokens, err));
    if (used_nbytes > 0 && p->text.data) {
        p->place.is_first = false;
        p->text.length -= used_nbytes;
        memmove(p->text.data, p->text.data + used_nbytes, p->text.length + 1);
    }
    if (!p->place.is_last && p->text.length > MAX_UNDIVIDED_NBYTES)
        return cz_fail(
            err, CZ_ERR_FORMAT,
            "more than %s of text have no place where the tokenizer can divide them; give "
            "the text as rows",
            cz_bytes_text((double)MAX_UNDIVIDED_NBYTES).text);
    return cz_packer_add(l, &p->packer, &p->tokens, err);
}

static cz_status name_file(const cz_loader *l, cz_status status, cz_error *err)
{
    cz_error_prefix(status, err, "%s", l->path);
    return status;
}

/* For causal-lm, the tokens are the same as if the whole text were tokenized at once. */
static cz_status read_pieces(cz_loader *l, plain_text *p, cz_error *err)
{
    const bool is_causal = cz_task_predicts_next_tokens(l->columns.task);
    CZ_TRY(name_file(l, cz_packer_open(l, &p->packer, err), err));
    if (is_causal)
        CZ_TRY(name_file(l, cz_packer_add(l, &p->packer, &p->packer.before, err), err));
    while (!p->place.is_last && cz_loader_room(l) > 0) {
        const size_t old_nbytes = p->text.length;
        CZ_TRY(cz_holdout_read_text(&l->side, l->reader, &p->text, err));
        p->place.is_last = p->text.length == old_nbytes;
        CZ_TRY(name_file(l, add_piece(l, p, err), err));
        cz_loader_show_progress(l, false);
    }
    if (is_causal)
        CZ_TRY(name_file(l, cz_packer_add(l, &p->packer, &p->packer.after, err), err));
    return CZ_OK;
}

cz_status cz_read_plain_text(cz_loader *l, cz_error *err)
{
    plain_text p = {.place.is_first = true};
    const cz_status status = read_pieces(l, &p, err);
    free(p.tokens.ids);
    free(p.text.data);
    cz_packer_clear(&p.packer);
    return status;
}
