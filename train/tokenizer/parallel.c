/* Cuts texts where that changes no id, to spread them over threads and to take them in pieces. */
#include "train/tokenizer/components.h"

#include <omp.h>

#include "core/memory.h"
#include "core/numbers.h"

#define JOB_NBYTES (32 * CZ_KIB)

/* Asks each component in turn. `offset` is within the text, and the text may end within a
 * character. */
static cz_status can_cut(cz_tokenizer *tokenizer, cz_text text, size_t offset, bool *can,
                         cz_error *err)
{
    *can = false;
    const char *after = text.data + offset;
    if (!cz_starts_character(*after) || cz_character_nbytes(*after) > text.nbytes - offset)
        return CZ_OK;
    const cz_seam raw = {cz_character_at(text.data + cz_previous_offset(text.data, offset)),
                         cz_character_at(after)};
    cz_seam seam = raw;
    CZ_TRY(cz_normalize_seam(&tokenizer->normalizer, tokenizer->encoders[0].normalized, &seam, can,
                             err));
    *can = *can && cz_added_tokens_can_cut(&tokenizer->added, false, raw) &&
           cz_added_tokens_can_cut(&tokenizer->added, true, seam);
    if (!*can)
        return CZ_OK;
    const cz_seam_fate fate = cz_split_seam(&tokenizer->splitters, &seam);
    *can = fate == CZ_SEAM_BETWEEN_WORDS ||
           (fate == CZ_SEAM_WITHIN_WORD && tokenizer->bpe && cz_bpe_can_cut(tokenizer->bpe, seam));
    return CZ_OK;
}

typedef struct encode_job {
    cz_text_view view;
    cz_token_list *list; /* Its text's. The first job of a text appends to it directly. */
    bool is_first;
    cz_token_list tokens; /* Of any other. */
} encode_job;

typedef struct job_list {
    encode_job *items;
    size_t count;
    size_t capacity;
    size_t nbytes;
} job_list;

static cz_status add_jobs(cz_tokenizer *tokenizer, job_list *jobs, cz_text text,
                          cz_text_start start, cz_token_list *list, cz_error *err)
{
    for (size_t begin = 0, end; begin < text.nbytes; begin = end) {
        for (end = cz_min(begin + JOB_NBYTES, text.nbytes); end < text.nbytes; end++) {
            bool can;
            CZ_TRY(can_cut(tokenizer, text, end, &can, err));
            if (can)
                break;
        }
        CZ_TRY(CZ_RESERVE(jobs->items, jobs->capacity, jobs->count + 1, err));
        jobs->items[jobs->count++] = (encode_job){
            .view = {text.data + begin, end - begin, begin == 0 ? start : CZ_AFTER_CUT},
            .list = list,
            .is_first = begin == 0,
        };
    }
    jobs->nbytes += text.nbytes;
    return CZ_OK;
}

static cz_status run_job(const cz_tokenizer *tokenizer, encode_job *j, cz_error *err)
{
    cz_token_list *target = j->is_first ? j->list : &j->tokens;
    /* Work on a copy: the lists next to the target in memory belong to other threads. */
    cz_token_list tokens = *target;
    const cz_status status = cz_encode_view(tokenizer, &tokenizer->encoders[omp_get_thread_num()],
                                            j->view, &tokens, err);
    *target = tokens;
    return status;
}

/* Reports the first of the failures, so that the message does not depend on the threads. */
static cz_status run_jobs(const cz_tokenizer *tokenizer, job_list *jobs, cz_error *err)
{
    cz_status status = CZ_OK;
    size_t first_failed = jobs->count;
#pragma omp parallel for schedule(dynamic)                                                         \
    num_threads(tokenizer->n_encoders) if (jobs->nbytes > JOB_NBYTES)
    for (size_t i = 0; i < jobs->count; i++) {
        cz_error own;
        const cz_status own_status = run_job(tokenizer, &jobs->items[i], &own);
        if (own_status == CZ_OK)
            continue;
#pragma omp critical(cz_tokenizer_failure)
        if (i < first_failed) {
            first_failed = i;
            status = cz_fail(err, own_status, "%s", own.message);
        }
    }
    for (size_t i = 0; i < jobs->count; i++) {
        encode_job *j = &jobs->items[i];
        if (status == CZ_OK)
            status = cz_token_list_append(j->list, j->tokens.ids, j->tokens.count, err);
        free(j->tokens.ids);
    }
    return status;
}

static cz_status encode_texts(cz_tokenizer *tokenizer, const cz_text *texts, size_t n_texts,
                              cz_text_start start, cz_token_list *lists, cz_error *err)
{
    job_list jobs = {0};
    cz_status status = CZ_OK;
    for (size_t i = 0; i < n_texts && status == CZ_OK; i++)
        status = add_jobs(tokenizer, &jobs, texts[i], start, &lists[i], err);
    if (status == CZ_OK)
        status = run_jobs(tokenizer, &jobs, err);
    free(jobs.items);
    return status;
}

cz_status cz_tokenizer_encode_each(cz_tokenizer *tokenizer, const cz_text *texts, size_t n_texts,
                                   cz_token_list *lists, cz_error *err)
{
    return encode_texts(tokenizer, texts, n_texts, CZ_AT_START, lists, err);
}

cz_status cz_tokenizer_encode_piece(cz_tokenizer *tokenizer, cz_text piece, cz_piece_place place,
                                    size_t *used_nbytes, cz_token_list *tokens, cz_error *err)
{
    size_t end = piece.nbytes;
    for (bool can = place.is_last; !can && end > 0;) {
        if (--end > 0)
            CZ_TRY(can_cut(tokenizer, piece, end, &can, err));
    }
    *used_nbytes = end;
    const cz_text used = {piece.data, end};
    return encode_texts(tokenizer, &used, 1, place.is_first ? CZ_AT_START : CZ_AFTER_CUT, tokens,
                        err);
}
