#include "train/tokenizer/vocabulary.h"

#include <string.h>

#include "core/memory.h"
#include "core/numbers.h"

typedef struct cz_vocabulary_slot {
    uint32_t start; /* As in `starts`: 0 in a free slot. */
    uint32_t nbytes;
    int32_t id;
} slot;

void cz_vocabulary_clear(cz_vocabulary *vocabulary)
{
    free(vocabulary->slots);
    free(vocabulary->starts);
    free(vocabulary->spellings.data);
    *vocabulary = (cz_vocabulary){0};
}

static const char *spelling_at(const cz_vocabulary *vocabulary, uint32_t start)
{
    return vocabulary->spellings.data + start - 1;
}

/* The slot of a spelling, or the free one where it belongs. */
static slot *find_slot(const cz_vocabulary *vocabulary, const char *spelling, size_t nbytes)
{
    for (size_t index = cz_hash_bytes(0, spelling, nbytes);; index++) {
        slot *s = &vocabulary->slots[index & (vocabulary->n_slots - 1)];
        if (s->start == 0 || (s->nbytes == nbytes &&
                              memcmp(spelling_at(vocabulary, s->start), spelling, nbytes) == 0))
            return s;
    }
}

static cz_status grow_slots(cz_vocabulary *vocabulary, cz_error *err)
{
    slot *old = vocabulary->slots;
    const size_t n_old = vocabulary->n_slots;
    const size_t n_slots = cz_max(2 * n_old, 256);
    slot *slots = NULL;
    CZ_TRY(CZ_NEW(slots, n_slots, err));
    vocabulary->slots = slots;
    vocabulary->n_slots = n_slots;
    for (size_t i = 0; i < n_old; i++) {
        if (old[i].start != 0)
            *find_slot(vocabulary, spelling_at(vocabulary, old[i].start), old[i].nbytes) = old[i];
    }
    free(old);
    return CZ_OK;
}

cz_status cz_vocabulary_add(cz_vocabulary *vocabulary, const char *spelling, size_t nbytes,
                            size_t id, cz_error *err)
{
    if (id > CZ_MAX_TOKEN_ID)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "the id of the token \"%.*s\" is not a whole number from 0 to %d; save the "
                       "tokenizer again",
                       (int)nbytes, spelling, CZ_MAX_TOKEN_ID);
    const char *other = cz_vocabulary_spelling(vocabulary, (int32_t)id);
    if (other)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "the tokens \"%s\" and \"%.*s\" both have the id %zu; check that it is the "
                       "right file",
                       other, (int)nbytes, spelling, id);
    if (2 * vocabulary->n_spellings >= vocabulary->n_slots)
        CZ_TRY(grow_slots(vocabulary, err));
    if (id >= vocabulary->id_limit) {
        CZ_TRY(CZ_RESERVE(vocabulary->starts, vocabulary->starts_capacity, id + 1, err));
        memset(vocabulary->starts + vocabulary->id_limit, 0,
               (id + 1 - vocabulary->id_limit) * sizeof *vocabulary->starts);
        vocabulary->id_limit = id + 1;
    }
    const uint32_t start = (uint32_t)vocabulary->spellings.length + 1;
    CZ_TRY(cz_string_append(&vocabulary->spellings, spelling, nbytes, err));
    CZ_TRY(cz_string_append(&vocabulary->spellings, "", 1, err));
    slot *s = find_slot(vocabulary, spelling, nbytes);
    vocabulary->n_spellings += s->start == 0;
    *s = (slot){start, (uint32_t)nbytes, (int32_t)id};
    vocabulary->starts[id] = start;
    vocabulary->longest_nbytes = cz_max(vocabulary->longest_nbytes, nbytes);
    return CZ_OK;
}

cz_status cz_vocabulary_read(cz_vocabulary *vocabulary, const cJSON *object, cz_error *err)
{
    if (!cJSON_IsObject(object) || !object->child)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "the vocabulary is not an object of tokens and their ids; check that it is "
                       "the right file");
    for (const cJSON *entry = object->child; entry; entry = entry->next) {
        size_t id;
        if (!cz_json_size(entry, &id))
            id = SIZE_MAX;
        CZ_TRY(cz_vocabulary_add(vocabulary, entry->string, strlen(entry->string), id, err));
    }
    return CZ_OK;
}

int32_t cz_vocabulary_find(const cz_vocabulary *vocabulary, const char *spelling, size_t nbytes)
{
    if (vocabulary->n_slots == 0 || nbytes > vocabulary->longest_nbytes)
        return CZ_NO_TOKEN;
    const slot *s = find_slot(vocabulary, spelling, nbytes);
    return s->start != 0 ? s->id : CZ_NO_TOKEN;
}

int32_t cz_vocabulary_id(const cz_vocabulary *vocabulary, const char *spelling)
{
    return cz_vocabulary_find(vocabulary, spelling, strlen(spelling));
}

const char *cz_vocabulary_spelling(const cz_vocabulary *vocabulary, int32_t id)
{
    if (id < 0 || (size_t)id >= vocabulary->id_limit || vocabulary->starts[id] == 0)
        return NULL;
    return spelling_at(vocabulary, vocabulary->starts[id]);
}

/* A byte that is printable in Latin-1 is its own character. The others count up from U+0100. */
static const struct alphabet_run {
    int32_t byte;
    int32_t character;
    int32_t length;
} alphabet[] = {
    {0x00, 0x100, 33}, {0x21, 0x21, 94}, {0x7f, 0x121, 34},
    {0xa1, 0xa1, 12},  {0xad, 0x143, 1}, {0xae, 0xae, 82},
};

int32_t cz_character_for_byte(unsigned char byte)
{
    const struct alphabet_run *run = alphabet;
    while (byte >= run->byte + run->length)
        run++;
    return run->character + byte - run->byte;
}

bool cz_byte_for_character(int32_t character, unsigned char *byte)
{
    for (size_t i = 0; i < CZ_LENGTH(alphabet); i++) {
        const int32_t place = character - alphabet[i].character;
        if (place >= 0 && place < alphabet[i].length) {
            *byte = (unsigned char)(alphabet[i].byte + place);
            return true;
        }
    }
    return false;
}
