/* Runs text through a tokenizer's components. */
#include "train/tokenizer/components.h"

typedef struct encode_call {
    const cz_tokenizer *tokenizer;
    cz_encoder *encoder;
    cz_token_list *tokens;
} encode_call;

static cz_status encode_word(void *context, cz_text_view word, cz_error *err)
{
    const encode_call *p = context;
    const cz_tokenizer *t = p->tokenizer;
    if (t->bpe)
        return cz_bpe_encode(t->bpe, &p->encoder->merging, word.data, word.nbytes, p->tokens, err);
    return cz_wordpiece_encode(&t->wordpiece, word.data, word.nbytes, p->tokens, err);
}

static cz_status encode_normalized(void *context, cz_text_view view, cz_error *err)
{
    encode_call *p = context;
    return cz_split(&p->tokenizer->splitters, &p->encoder->splitting, view, encode_word, p, err);
}

/* Takes the added tokens of one kind out of the text, and has the rest encoded. */
static cz_status encode_around_added(encode_call *p, cz_text_view view, bool normalized,
                                     cz_text_visitor *encode, cz_error *err)
{
    cz_added_search search = {.text = view.data, .nbytes = view.nbytes, .normalized = normalized};
    size_t done = 0;
    while (cz_added_tokens_next(&p->tokenizer->added, &search)) {
        if (search.begin > done)
            CZ_TRY(encode(p, cz_text_subview(view, done, search.begin), err));
        CZ_TRY(cz_token_list_append(p->tokens, &search.id, 1, err));
        done = search.end;
    }
    return done < view.nbytes ? encode(p, cz_text_subview(view, done, view.nbytes), err) : CZ_OK;
}

static cz_status encode_raw(void *context, cz_text_view view, cz_error *err)
{
    encode_call *p = context;
    CZ_TRY(cz_normalize(&p->tokenizer->normalizer, p->encoder->normalized, &view, err));
    return encode_around_added(p, view, true, encode_normalized, err);
}

cz_status cz_encode_view(const cz_tokenizer *tokenizer, cz_encoder *encoder, cz_text_view view,
                         cz_token_list *tokens, cz_error *err)
{
    encode_call p = {tokenizer, encoder, tokens};
    return encode_around_added(&p, view, false, encode_raw, err);
}

cz_status cz_tokenizer_encode(cz_tokenizer *tokenizer, const char *text, size_t nbytes,
                              cz_token_list *tokens, cz_error *err)
{
    return cz_encode_view(tokenizer, &tokenizer->encoders[0],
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
