#include "tools/cli/flags.h"

#include <assert.h>
#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "core/memory.h"
#include "core/text.h"
#include "tools/cli/flag_values.h"

typedef struct parser {
    const cz_command *command;
    char *const *next; /* The words that are left. */
    char *const *end;
    bool has_positionals;
    char *values;
    cz_args *args;
} parser;

static bool is_named_flag(const cz_flag *flag)
{
    return flag->type != CZ_FLAG_HEADING && !flag->positional;
}

/* A negative number and a lone dash are values. */
static bool looks_like_flag(const char *word)
{
    return word[0] == '-' && (word[1] == '-' || isalpha((unsigned char)word[1]));
}

static bool value_is_next(const parser *p)
{
    return p->next < p->end && !looks_like_flag(*p->next);
}

/* A word's name as the table spells it: without the leading dashes and the value. */
static cz_flag_label name_in(const char *word)
{
    const char *start = word + (word[1] == '-' ? 2 : 1);
    cz_flag_label name;
    snprintf(name.text, sizeof name.text, "%.*s", (int)strcspn(start, "="), start);
    for (char *dash = strchr(name.text, '-'); dash; dash = strchr(dash, '-'))
        *dash = '_';
    return name;
}

static bool is_called(const cz_flag *flag, const char *name)
{
    for (const char *const *alias = flag->hidden_aliases; alias && *alias; alias++) {
        if (strcmp(name, *alias) == 0)
            return true;
    }
    return strcmp(name, flag->name) == 0 || (flag->alias && strcmp(name, flag->alias) == 0);
}

static const cz_flag *find_flag(const cz_command *command, const char *word)
{
    const cz_flag_label name = name_in(word);
    const bool is_long = word[1] == '-';
    for (const cz_flag *flag = command->flags; flag < command->flags + command->n_flags; flag++) {
        const bool by_letter = name.text[0] == flag->letter && strlen(name.text) == 1;
        if (is_named_flag(flag) && (is_long ? is_called(flag, name.text) : by_letter))
            return flag;
    }
    return NULL;
}

static cz_status fail_unknown(const cz_command *command, const char *word, cz_error *err)
{
    const cz_flag_label name = name_in(word);
    cz_nearest nearest = {.word = name.text};
    const char *completed = NULL;
    for (const cz_flag *flag = command->flags; flag < command->flags + command->n_flags; flag++) {
        if (!is_named_flag(flag))
            continue;
        cz_nearest_offer(&nearest, flag->name);
        if (flag->alias)
            cz_nearest_offer(&nearest, flag->alias);
        if (!completed && strlen(name.text) > 2 && strstr(flag->name, name.text))
            completed = flag->name;
    }
    cz_nearest_offer(&nearest, "help");
    cz_nearest_offer(&nearest, "version");
    const bool is_typo = nearest.best && (nearest.distance <= 2 || !completed);
    const char *meant = is_typo ? nearest.best : completed;
    const int length = (int)strcspn(word, "=");
    if (meant)
        return cz_fail(err, CZ_ERR_ARGUMENT, "unknown flag %.*s; did you mean --%s?", length, word,
                       meant);
    return cz_fail(err, CZ_ERR_ARGUMENT, "unknown flag %.*s; `%s --help` lists the flags", length,
                   word, command->name);
}

static cz_status append_to_list(parser *p, const cz_flag *flag, const char *text, cz_error *err)
{
    const char ***list = &p->args->lists[flag - p->command->flags];
    if (!*list) /* Room for this text, every word that is left, and the NULL. */
        CZ_TRY(CZ_NEW(*list, (size_t)(p->end - p->next) + 2, err));
    const char **end = *list;
    while (*end)
        end++;
    *end = text;
    *(const char *const **)(p->values + flag->offset) = *list;
    return CZ_OK;
}

static cz_status store(parser *p, const cz_flag *flag, const char *shown_name, const char *text,
                       cz_error *err)
{
    if (!*text)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "%s is empty; give it a value, and check the variables in the command",
                       shown_name);
    if (flag->type == CZ_FLAG_LIST)
        return append_to_list(p, flag, text, err);
    return cz_flag_store(flag, shown_name, text, p->values + flag->offset, err);
}

/* A word such as "1" or "y" after a boolean might as well be a positional, if there are any. */
static const char *take_boolean(parser *p)
{
    bool value = false;
    if (value_is_next(p) && cz_flag_boolean(*p->next, !p->has_positionals, &value))
        return *p->next++;
    return "true";
}

/* Whether the value of a refused flag asks for nothing. */
static bool is_off(const cz_flag *flag, const char *text)
{
    bool on = true;
    if (cz_flag_boolean(text, true, &on))
        return !on;
    return text[strspn(text, "0.")] == '\0' || strcasecmp(text, "none") == 0 ||
           (flag->off && strcmp(text, flag->off) == 0);
}

static cz_status store_values(parser *p, const cz_flag *flag, const char *shown_name, cz_error *err)
{
    if (!value_is_next(p))
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "%s needs a value; add it, as %s=VALUE if it starts with a dash", shown_name,
                       shown_name);
    do
        CZ_TRY(store(p, flag, shown_name, *p->next++, err));
    while (flag->takes_several && value_is_next(p));
    return CZ_OK;
}

static void mark_given(parser *p, const cz_flag *flag)
{
    p->args->given[flag - p->command->flags] = true;
    if (flag->given_offset != 0)
        *(bool *)(p->values + flag->given_offset) = true;
}

static cz_status parse_flag(parser *p, const char *word, cz_error *err)
{
    const cz_flag *flag = find_flag(p->command, word);
    if (!flag)
        return fail_unknown(p->command, word, err);
    mark_given(p, flag);
    cz_flag_label shown;
    snprintf(shown.text, sizeof shown.text, "%.*s", (int)strcspn(word, "="), word);
    const char *equals = strchr(word, '=');
    const char *text = equals ? equals + 1 : NULL;

    switch (flag->type) {
    case CZ_FLAG_IGNORED:
        while (!text && value_is_next(p))
            p->next++;
        return CZ_OK;
    case CZ_FLAG_REFUSED:
        if ((text || value_is_next(p)) && is_off(flag, text ? text : *p->next++))
            return CZ_OK;
        return cz_fail(err, CZ_ERR_ARGUMENT, "%s is not supported; %s", shown.text, flag->help);
    case CZ_FLAG_BOOLEAN:
        return store(p, flag, shown.text, text ? text : take_boolean(p), err);
    default:
        return text ? store(p, flag, shown.text, text, err)
                    : store_values(p, flag, shown.text, err);
    }
}

static const cz_flag *next_positional(const parser *p)
{
    for (size_t i = 0; i < p->command->n_flags; i++) {
        if (p->command->flags[i].positional && !p->args->given[i])
            return &p->command->flags[i];
    }
    return NULL;
}

static cz_status parse_positional(parser *p, const char *word, cz_error *err)
{
    const cz_flag *flag = next_positional(p);
    if (!flag)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "unexpected argument \"%s\"; a flag starts with -- and takes one value, and "
                       "a value with spaces or * needs quotes",
                       word);
    mark_given(p, flag);
    return store(p, flag, flag->name, word, err);
}

static cz_status parse_words(parser *p, cz_error *err)
{
    bool flags_ended = false;
    while (p->next < p->end) {
        const char *word = *p->next++;
        if (flags_ended || !looks_like_flag(word))
            CZ_TRY(parse_positional(p, word, err));
        else if (strcmp(word, "--") == 0)
            flags_ended = true;
        else
            CZ_TRY(parse_flag(p, word, err));
    }
    const cz_flag *missing = next_positional(p);
    if (missing)
        return cz_fail(err, CZ_ERR_ARGUMENT, "%s is missing; the usage is `%s %s`", missing->name,
                       p->command->name, p->command->usage);
    return CZ_OK;
}

static cz_intent find_request(int argc, char *const *argv)
{
    for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++) {
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0)
            return CZ_INTENT_HELP;
        if (strcmp(argv[i], "--version") == 0)
            return CZ_INTENT_VERSION;
    }
    return CZ_INTENT_RUN;
}

cz_status cz_args_parse(const cz_command *command, int argc, char *const *argv, void *values,
                        cz_args *out, cz_error *err)
{
    assert(command->n_flags <= CZ_MAX_FLAGS);
    *out = (cz_args){.command = command, .intent = find_request(argc, argv)};
    if (out->intent != CZ_INTENT_RUN)
        return CZ_OK;
    parser p = {
        .command = command, .next = argv + 1, .end = argv + argc, .values = values, .args = out};
    p.has_positionals = next_positional(&p) != NULL;
    const cz_status status = parse_words(&p, err);
    if (status != CZ_OK)
        cz_args_clear(out);
    return status;
}

void cz_args_clear(cz_args *args)
{
    for (size_t i = 0; i < CZ_MAX_FLAGS; i++) {
        free(args->lists[i]);
        args->lists[i] = NULL;
    }
}

cz_status cz_args_list_ignored(const cz_args *args, cz_string *names, cz_error *err)
{
    for (size_t i = 0; i < args->command->n_flags; i++) {
        const cz_flag *flag = &args->command->flags[i];
        if (args->given[i] && flag->type == CZ_FLAG_IGNORED)
            CZ_TRY(cz_string_format(names, err, " --%s", flag->name));
    }
    return CZ_OK;
}
