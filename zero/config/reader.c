#include "zero/config/reader.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "core/numbers.h"
#include "core/text.h"
#include "zero/config/syntax.h"

/* Past this many, unknown keys get no suggestion, so that a wrong file is dealt with quickly. */
#define MAX_SUGGESTIONS 64

typedef struct reader {
    cz_config *config;
    cz_notes *faults;
    const cJSON *by_key[CZ_MAX_KEYS]; /* The member that gave each key so far. */
    const cJSON *by_id[CZ_KEY_COUNT];
    size_t n_unknown;
} reader;

static void read_members(reader *r, const cJSON *object, const char *block, bool open);

/* Notes a fault at a member's line, or with CZ_OK a warning. */
__attribute__((format(printf, 4, 5))) static void note(reader *r, cz_status status,
                                                       const cJSON *member, const char *format, ...)
{
    char text[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    cz_notes_add(status == CZ_OK ? &r->config->lasting_warnings : r->faults, status,
                 "%s, line %zu: %s", r->config->name, cz_member_line(member), text);
}

/* Scripts keep settings of their own in a config, so an unknown key may be harmless. But a name
 * this close to an honoured key is a typo, and going on would train with that key's default. */
static bool is_misspelt(const char *name, const cz_key *meant)
{
    const bool is_honoured = meant->id != CZ_KEY_NONE || meant->kind == CZ_RULE_BLOCK;
    const size_t length = strlen(meant->path);
    const size_t most_edits = cz_min(2, length / 5);
    return is_honoured && cz_edit_distance(name, meant->path) <= most_edits;
}

static void note_unknown(reader *r, const cJSON *member, const char *block, bool is_open_block)
{
    const cz_key *meant =
        r->n_unknown++ < MAX_SUGGESTIONS ? cz_key_nearest(block, member->string) : NULL;
    const bool open = is_open_block && !(meant && is_misspelt(member->string, meant));
    cz_phrase remedy = {"remove it"};
    if (meant)
        snprintf(remedy.text, sizeof remedy.text, "did you mean %s?", meant->path);
    note(r, open ? CZ_OK : CZ_ERR_CONFIG, member, "unknown key \"%.100s\"%s%s%s; %s",
         member->string, *block ? " in " : "", block, open ? " has no effect" : "", remedy.text);
}

/* Records that `member` gives the key, unless another already did, under any of its names. */
static bool claim(reader *r, const cz_key *key, const cJSON *member)
{
    const cJSON **first = key->id == CZ_KEY_NONE ? &r->by_key[key - cz_keys] : &r->by_id[key->id];
    if (!*first) {
        *first = member;
        return true;
    }
    note(r, CZ_ERR_CONFIG, member, "%s is given twice, first as \"%s\" on line %zu; keep one",
         key->path, (*first)->string, cz_member_line(*first));
    return false;
}

static void set_number(reader *r, cz_key_id id, double number, const cJSON *member)
{
    r->config->values[id] =
        (cz_key_value){.state = CZ_KEY_IS_SET, .number = number, .line = cz_member_line(member)};
}

static void read_block(reader *r, const cz_key *key, const cJSON *member)
{
    bool on = false;
    if (cJSON_IsObject(member)) {
        if (key->id != CZ_KEY_NONE && member->child)
            set_number(r, key->id, 1, member);
        read_members(r, member, key->path, key->kind == CZ_RULE_OPEN_BLOCK);
    } else if (strcmp(key->path, "zero_optimization") == 0 && cJSON_IsBool(member)) {
        set_number(r, CZ_KEY_STAGE, cJSON_IsTrue(member), member); /* The oldest form. */
    } else if (!cJSON_IsNull(member) && (!cz_read_boolean(member, &on) || on)) {
        note(r, CZ_ERR_CONFIG, member, "%s is %s; make it a block of keys, { ... }", key->path,
             cz_json_excerpt(member).text);
    }
}

static void read_value(reader *r, const cz_key *key, const cJSON *member)
{
    cz_key_value value;
    cz_error fault;
    const cz_status status = cz_key_value_read(key, member, &value, &fault);
    value.line = cz_member_line(member);
    if (status != CZ_OK)
        note(r, status, member, "%s", fault.message);
    else if (key->id != CZ_KEY_NONE)
        r->config->values[key->id] = value;
}

/* The parameters of an optimizer or a schedule that is refused would only add noise. */
static bool has_bad_type(const cJSON *object, const char *block)
{
    const cz_key *key = cz_key_find(block, "type");
    const cJSON *type = cz_json_get(object, "type");
    cz_key_value value;
    return key && type && cz_key_value_read(key, type, &value, NULL) != CZ_OK;
}

static void read_members(reader *r, const cJSON *object, const char *block, bool open)
{
    const bool skip_params = has_bad_type(object, block);
    const bool has_bf16 = cz_json_get(object, "bf16") != NULL;
    for (const cJSON *member = object->child; member; member = member->next) {
        const char *name = member->string;
        if (cz_starts_with(name, "_comment") || (skip_params && strcmp(name, "params") == 0))
            continue;
        const bool old_bf16 = !*block && strcmp(name, "bfloat16") == 0;
        const cz_key *key = cz_key_find(block, old_bf16 ? "bf16" : name);
        if (old_bf16 && has_bf16)
            note(r, CZ_OK, member, "bfloat16 has no effect beside bf16, its new name; remove it");
        else if (!key)
            note_unknown(r, member, block, open);
        else if (!claim(r, key, member))
            continue;
        else if (key->kind == CZ_RULE_BLOCK || key->kind == CZ_RULE_OPEN_BLOCK)
            read_block(r, key, member);
        else
            read_value(r, key, member);
    }
}

void cz_config_read(cz_config *config, const cJSON *root, cz_notes *faults)
{
    reader r = {.config = config, .faults = faults};
    read_members(&r, root, "", true);
}
