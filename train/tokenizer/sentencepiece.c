/* Reads SentencePiece's tokenizer.model, a protocol buffer, as transformers' LlamaTokenizer does.
 */
#include "train/tokenizer/components.h"

#include <math.h>

#include "core/encoding.h"
#include "core/files.h"
#include "core/memory.h"
#include "core/numbers.h"

#define MAX_MODEL_NBYTES (16 * CZ_MIB)
#define MAX_PIECE_NBYTES 256

/* The numbers in sentencepiece_model.proto. */
enum {
    WIRE_VARINT = 0,
    WIRE_64_BITS = 1,
    WIRE_BYTES = 2,
    WIRE_32_BITS = 5
};
enum {
    MODEL_PIECE = 1,
    MODEL_TRAINER = 2,
    MODEL_NORMALIZER = 3
};
enum {
    PIECE_TEXT = 1,
    PIECE_SCORE = 2,
    PIECE_TYPE = 3
};
enum {
    TYPE_NORMAL = 1,
    TYPE_UNKNOWN = 2,
    TYPE_CONTROL = 3,
    TYPE_USER_DEFINED = 4
};
enum {
    TRAINER_KIND = 3,
    TRAINER_SPACE_AS_SUFFIX = 24,
    TRAINER_BYTE_FALLBACK = 35
};
enum {
    KIND_UNIGRAM = 1,
    KIND_BPE = 2
};
enum {
    NORMALIZER_MAP = 2,
    NORMALIZER_PREFIX = 3,
    NORMALIZER_SQUEEZE = 4,
    NORMALIZER_ESCAPE = 5
};

typedef struct field {
    uint64_t number;
    uint64_t value; /* Of a varint. */
    cz_text bytes;  /* Of any other. */
} field;

typedef struct piece {
    int32_t id;
    float score;
    uint64_t type;
} piece;

typedef struct model {
    piece *pieces;
    size_t n_pieces;
    size_t capacity;
    /* By field number: a varint's value, or the length of anything else. */
    uint64_t trainer[TRAINER_BYTE_FALLBACK + 1];
    uint64_t normalizer[NORMALIZER_ESCAPE + 1];
} model;

static cz_status damaged(cz_error *err)
{
    return cz_fail(err, CZ_ERR_FORMAT,
                   "it is not a SentencePiece model, or it is damaged; put the model's "
                   "tokenizer.json beside it");
}

static cz_status take_varint(cz_text *rest, uint64_t *value, cz_error *err)
{
    *value = 0;
    for (unsigned shift = 0; shift < 64 && rest->nbytes > 0; shift += 7) {
        const unsigned char byte = (unsigned char)*rest->data++;
        rest->nbytes--;
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return CZ_OK;
    }
    return damaged(err);
}

static cz_status take_field(cz_text *rest, field *out, cz_error *err)
{
    uint64_t key;
    CZ_TRY(take_varint(rest, &key, err));
    *out = (field){.number = key >> 3, .bytes = {rest->data, 0}};
    const uint64_t wire = key & 7;
    uint64_t nbytes = wire == WIRE_32_BITS ? 4 : 8;
    if (wire == WIRE_VARINT)
        return take_varint(rest, &out->value, err);
    if (wire == WIRE_BYTES)
        CZ_TRY(take_varint(rest, &nbytes, err));
    if (nbytes > rest->nbytes ||
        (wire != WIRE_BYTES && wire != WIRE_32_BITS && wire != WIRE_64_BITS))
        return damaged(err);
    out->bytes = (cz_text){rest->data, nbytes};
    *rest = (cz_text){rest->data + nbytes, rest->nbytes - nbytes};
    return CZ_OK;
}

static cz_status read_settings(cz_text message, uint64_t *values, size_t count, cz_error *err)
{
    while (message.nbytes > 0) {
        field f;
        CZ_TRY(take_field(&message, &f, err));
        if (f.number < count)
            values[f.number] = f.value + f.bytes.nbytes;
    }
    return CZ_OK;
}

static cz_status read_piece(model *m, cz_text message, cz_vocabulary *vocabulary, cz_error *err)
{
    piece p = {.id = (int32_t)m->n_pieces, .type = TYPE_NORMAL};
    cz_text text = {0};
    while (message.nbytes > 0) {
        field f;
        CZ_TRY(take_field(&message, &f, err));
        if (f.number == PIECE_TEXT)
            text = f.bytes;
        else if (f.number == PIECE_SCORE && f.bytes.nbytes == sizeof p.score)
            memcpy(&p.score, f.bytes.data, sizeof p.score);
        else if (f.number == PIECE_TYPE)
            p.type = f.value;
    }
    bool is_text;
    CZ_TRY(cz_check_text(text.data, text.nbytes, &is_text, err));
    if (text.nbytes == 0 || !is_text || isnan(p.score) ||
        cz_vocabulary_find(vocabulary, text.data, text.nbytes) != CZ_NO_TOKEN)
        return damaged(err);
    if (text.nbytes > MAX_PIECE_NBYTES)
        return cz_refuse_in_tokenizer("a piece of more than 256 bytes in", "pieces", err);
    CZ_TRY(cz_vocabulary_add(vocabulary, text.data, text.nbytes, m->n_pieces, err));
    CZ_TRY(CZ_RESERVE(m->pieces, m->capacity, m->n_pieces + 1, err));
    m->pieces[m->n_pieces++] = p;
    return CZ_OK;
}

static cz_status read_model(model *m, cz_text message, cz_vocabulary *vocabulary, cz_error *err)
{
    while (message.nbytes > 0) {
        field f;
        CZ_TRY(take_field(&message, &f, err));
        if (f.number == MODEL_PIECE)
            CZ_TRY(read_piece(m, f.bytes, vocabulary, err));
        else if (f.number == MODEL_TRAINER)
            CZ_TRY(read_settings(f.bytes, m->trainer, CZ_LENGTH(m->trainer), err));
        else if (f.number == MODEL_NORMALIZER)
            CZ_TRY(read_settings(f.bytes, m->normalizer, CZ_LENGTH(m->normalizer), err));
    }
    return m->n_pieces > 0 ? CZ_OK : damaged(err);
}

static cz_status check_settings(const model *m, cz_error *err)
{
    const uint64_t kind = m->trainer[TRAINER_KIND];
    if (kind != KIND_BPE)
        return cz_refuse_in_tokenizer("the model",
                                      kind == KIND_UNIGRAM ? "Unigram" : "word or char", err);
    if (m->trainer[TRAINER_SPACE_AS_SUFFIX])
        return cz_refuse_in_tokenizer("the option", "treat_whitespace_as_suffix", err);
    if (m->normalizer[NORMALIZER_MAP])
        return cz_refuse_in_tokenizer("the normalizer", "precompiled_charsmap", err);
    if (m->normalizer[NORMALIZER_SQUEEZE])
        return cz_refuse_in_tokenizer("the option", "remove_extra_whitespaces", err);
    if (!m->normalizer[NORMALIZER_ESCAPE])
        return cz_refuse_in_tokenizer("turning off", "escape_whitespaces", err);
    return CZ_OK;
}

static int compare_scores(const void *a, const void *b)
{
    const piece *first = a;
    const piece *second = b;
    if (first->score != second->score)
        return first->score < second->score ? 1 : -1;
    return first->id - second->id;
}

/* A piece comes from any two that spell it. */
static cz_status add_merges(cz_tokenizer *tokenizer, const char *spelling, cz_error *err)
{
    char left[MAX_PIECE_NBYTES + 1] = {0};
    for (size_t i = 1; spelling[i] != '\0'; i++) {
        left[i - 1] = spelling[i - 1];
        if (cz_vocabulary_id(&tokenizer->vocabulary, left) != CZ_NO_TOKEN &&
            cz_vocabulary_id(&tokenizer->vocabulary, spelling + i) != CZ_NO_TOKEN)
            CZ_TRY(cz_bpe_add_merge(tokenizer->bpe, left, spelling + i, err));
    }
    return CZ_OK;
}

static cz_status build(cz_tokenizer *tokenizer, model *m, const cJSON *config, cz_error *err)
{
    cz_prefixing prefixing =
        cz_flag_at(config, "legacy", false) ? CZ_PREFIX_ALWAYS : CZ_PREFIX_FIRST;
    if (!cz_flag_at(config, "add_prefix_space", m->normalizer[NORMALIZER_PREFIX] != 0))
        prefixing = CZ_PREFIX_NEVER;
    CZ_TRY(cz_splitters_add_llama(&tokenizer->splitters, prefixing, err));

    cz_bpe_options options = {.byte_fallback = m->trainer[TRAINER_BYTE_FALLBACK] != 0,
                              .fuse_unknown = true};
    for (const piece *p = m->pieces; p < m->pieces + m->n_pieces; p++) {
        const char *spelling = cz_vocabulary_spelling(&tokenizer->vocabulary, p->id);
        if (p->type == TYPE_UNKNOWN)
            options.unknown = spelling;
        if (p->type != TYPE_CONTROL && p->type != TYPE_USER_DEFINED)
            continue;
        CZ_TRY(cz_added_tokens_put(&tokenizer->added, spelling, p->id, (cz_added_options){0}, err));
        CZ_TRY(cz_token_list_append(&tokenizer->special_ids, &p->id, 1, err));
    }
    CZ_TRY(cz_bpe_create(&tokenizer->vocabulary, options, &tokenizer->bpe, err));
    qsort(m->pieces, m->n_pieces, sizeof *m->pieces, compare_scores);
    for (const piece *p = m->pieces; p < m->pieces + m->n_pieces; p++) {
        if (p->type == TYPE_NORMAL)
            CZ_TRY(
                add_merges(tokenizer, cz_vocabulary_spelling(&tokenizer->vocabulary, p->id), err));
    }
    return CZ_OK;
}

cz_status cz_read_sentencepiece(cz_tokenizer *tokenizer, const cz_tokenizer_files *files,
                                cz_error *err)
{
    model m = {
        .trainer = {[TRAINER_KIND] = KIND_UNIGRAM},
        .normalizer = {[NORMALIZER_PREFIX] = 1, [NORMALIZER_SQUEEZE] = 1, [NORMALIZER_ESCAPE] = 1},
    };
    cz_string bytes = {0};
    cz_status status;

    CZ_TRY(cz_read_bytes(files->fs, files->path, MAX_MODEL_NBYTES, &bytes, err));
    CZ_TRY_CLEANUP(
        read_model(&m, (cz_text){bytes.data, bytes.length}, &tokenizer->vocabulary, err));
    CZ_TRY_CLEANUP(check_settings(&m, err));
    status = build(tokenizer, &m, files->config.root, err);

cleanup:
    free(m.pieces);
    free(bytes.data);
    return cz_in_file(files->path, status, err);
}
