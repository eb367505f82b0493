/* Runs text through a tokenizer's stages. */
#include "train/tokenizer/pipeline.h"

typedef struct passage {
    const cz_tokenizer *tokenizer;
    cz_encoder *encoder;
    cz_token_list *tokens;
} passage;

static cz_status encode_word(void *context, cz_text_view word, cz_error *err)
{
    const passage *p = context;
    const cz_tokenizer *t = p->tokenizer;
    if (t->bpe)
        return cz_bpe_encode(t->bpe, &p->encoder->merging, word.data, word.nbytes, p->tokens, err);
    return cz_wordpiece_encode(&t->wordpiece, word.data, word.nbytes, p->tokens, err);
}

static cz_status encode_normalized(void *context, cz_text_view span, cz_error *err)
{
    passage *p = context;
    return cz_split(&p->tokenizer->splitters, &p->encoder->splitting, span, encode_word, p, err);
}

/* Takes the added tokens of one kind out of the text, and has the rest encoded. */
static cz_status encode_around_added(passage *p, cz_text_view span, bool normalized,
                                     cz_text_visitor *encode, cz_error *err)
{
    cz_added_search search = {.text = span.data, .nbytes = span.nbytes, .normalized = normalized};
    size_t done = 0;
    while (cz_added_tokens_next(&p->tokenizer->added, &search)) {
        if (search.begin > done)
            CZ_TRY(encode(p, cz_text_subview(span, done, search.begin), err));
        CZ_TRY(cz_token_list_append(p->tokens, &search.id, 1, err));
        done = search.end;
    }
    return done < span.nbytes ? encode(p, cz_text_subview(span, done, span.nbytes), err) : CZ_OK;
}

static cz_status encode_raw(void *context, cz_text_view span, cz_error *err)
{
    passage *p = context;
    CZ_TRY(cz_normalize(&p->tokenizer->normalizer, p->encoder->normalized, &span, err));
    return encode_around_added(p, span, true, encode_normalized, err);
}

cz_status cz_encode_span(const cz_tokenizer *tokenizer, cz_encoder *encoder, cz_text_view span,
                         cz_token_list *tokens, cz_error *err)
{
    passage p = {tokenizer, encoder, tokens};
    return encode_around_added(&p, span, false, encode_raw, err);
}

cz_status cz_tokenizer_encode(cz_tokenizer *tokenizer, const char *text, size_t nbytes,
                              cz_token_list *tokens, cz_error *err)
{
    return cz_encode_span(tokenizer, &tokenizer->encoders[0],
                          (cz_text_view){text, nbytes, CZ_AT_START}, tokens, err);
}

cz_status cz_tokenizer_lower_case(cz_tokenizer *tokenizer, cz_error *err)
{
    return cz_normalizer_lower_first(&tokenizer->normalizer, err);
}

cz_repo *cz_tokenizer_repo(const cz_tokenizer *tokenizer)
{
    return tokenizer->repo;
}

size_t cz_tokenizer_n_ids(const cz_tokenizer *tokenizer)
{
    return tokenizer->n_ids;
}

int32_t cz_tokenizer_begin_id(const cz_tokenizer *tokenizer)
{
    return tokenizer->role_ids[CZ_TOKEN_BEGIN];
}

int32_t cz_tokenizer_end_id(const cz_tokenizer *tokenizer)
{
    return tokenizer->role_ids[CZ_TOKEN_END];
}

int32_t cz_tokenizer_pad_id(const cz_tokenizer *tokenizer)
{
    return tokenizer->role_ids[CZ_TOKEN_PAD];
}

int32_t cz_tokenizer_mask_id(const cz_tokenizer *tokenizer)
{
    return tokenizer->role_ids[CZ_TOKEN_MASK];
}

bool cz_tokenizer_is_special(const cz_tokenizer *tokenizer, int32_t id)
{
    for (size_t i = 0; i < tokenizer->special_ids.count; i++) {
        if (tokenizer->special_ids.ids[i] == id)
            return true;
    }
    return false;
}
