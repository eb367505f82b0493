#include "train/args/freeze.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "ckpt/hf/lora/adapter.h"
#include "core/memory.h"
#include "core/text.h"
#include "zero/config/notes.h"

#define N_NEAR_NAMES 3
#define MAX_SHOWN_NBYTES 200

/* The names nearest to a pattern so far, nearest first. */
typedef struct near_names {
    const char *names[N_NEAR_NAMES];
    size_t distances[N_NEAR_NAMES];
} near_names;

/* The first of a tensor's names that a pattern matches, or NULL. */
static const char *matching_name(const char *pattern, const cz_freezable *tensor)
{
    for (size_t i = 0; i < tensor->n_names; i++) {
        const char *name = tensor->names[i];
        if (fnmatch(pattern, name, 0) == 0 ||
            fnmatch(pattern, cz_name_strip(name, CZ_PEFT_PREFIX), 0) == 0 ||
            fnmatch(pattern, cz_adapter_unwrap(name).text, 0) == 0)
            return name;
    }
    return NULL;
}

static bool any_matches(const char *const *patterns, const cz_freezable *tensor)
{
    for (; patterns && *patterns; patterns++) {
        if (matching_name(*patterns, tensor))
            return true;
    }
    return false;
}

static void offer_name(near_names *near, const char *name, size_t distance)
{
    size_t place = N_NEAR_NAMES;
    for (; place > 0 && (!near->names[place - 1] || distance < near->distances[place - 1]);
         place--) {
        if (place < N_NEAR_NAMES) {
            near->names[place] = near->names[place - 1];
            near->distances[place] = near->distances[place - 1];
        }
    }
    if (place < N_NEAR_NAMES) {
        near->names[place] = name;
        near->distances[place] = distance;
    }
}

/* A name ranks first if the pattern matches a part of it: people often leave out a prefix. */
static near_names find_near_names(const char *pattern, const cz_freezable *tensors,
                                  size_t n_tensors)
{
    char loose[MAX_SHOWN_NBYTES + sizeof "**"];
    snprintf(loose, sizeof loose, "*%.*s*", MAX_SHOWN_NBYTES, pattern);
    near_names near = {0};
    for (size_t i = 0; i < n_tensors; i++) {
        for (size_t j = 0; j < tensors[i].n_names; j++) {
            const char *name = tensors[i].names[j];
            const bool is_part = fnmatch(loose, name, FNM_CASEFOLD) == 0;
            offer_name(&near, name, is_part ? 0 : cz_edit_distance(pattern, name));
        }
    }
    return near;
}

static void note_no_match(const char *flag, const char *pattern, const cz_freezable *tensors,
                          size_t n_tensors, cz_notes *faults)
{
    const near_names near = find_near_names(pattern, tensors, n_tensors);
    char list[N_NEAR_NAMES * (MAX_SHOWN_NBYTES + sizeof ", ")] = "";
    for (size_t i = 0; i < N_NEAR_NAMES && near.names[i]; i++) {
        const size_t length = strlen(list);
        snprintf(list + length, sizeof list - length, "%s%.*s", i > 0 ? ", " : "", MAX_SHOWN_NBYTES,
                 near.names[i]);
    }
    cz_notes_add(faults, CZ_ERR_CONFIG,
                 "%s '%.*s' matches no tensor; the nearest names are %s; a pattern must match a "
                 "whole name, with * for any part",
                 flag, MAX_SHOWN_NBYTES, pattern, list);
}

/* In the flags that take STEP:PATTERN, the pattern follows the step. */
static void check_patterns(const char *flag, const char *const *values, const cz_freezable *tensors,
                           size_t n_tensors, cz_notes *faults)
{
    for (; values && *values; values++) {
        const char *pattern =
            cz_ends_with(flag, "_at") ? cz_read_timed_pattern(*values).pattern : *values;
        size_t n_matches = 0;
        size_t n_locked = 0;
        for (size_t i = 0; i < n_tensors; i++) {
            const bool matches = matching_name(pattern, &tensors[i]) != NULL;
            n_matches += matches;
            n_locked += matches && tensors[i].is_locked;
        }
        if (n_matches == 0)
            note_no_match(flag, pattern, tensors, n_tensors, faults);
        else if (n_locked == n_matches && !cz_starts_with(flag, "--freeze"))
            cz_notes_add(faults, CZ_ERR_CONFIG,
                         "%s '%.*s' matches only the base model, but with --lora_r only the "
                         "adapters and the head can train; match those, or drop --lora_r",
                         flag, MAX_SHOWN_NBYTES, pattern);
    }
}

static void warn_of_tie(const char *flag, const char *pattern, const cz_freezable *tensor,
                        bool frozen, const cz_log *log)
{
    const char *name = matching_name(pattern, tensor);
    if (name && name != tensor->names[0])
        cz_log_message(log, CZ_LOG_WARNING, "%s '%s' matches %s, which is tied to %s, so %s", flag,
                       pattern, name, tensor->names[0], frozen ? "both are frozen" : "both train");
}

static void warn_of_first_tie(const cz_train_options *options, const cz_freezable *tensor,
                              bool frozen, const cz_log *log)
{
    const char *const *patterns = frozen ? options->freeze : options->train_only;
    if (tensor->is_locked ||
        any_matches(patterns, &(cz_freezable){.names = tensor->names, .n_names = 1}))
        return;
    for (; patterns && *patterns; patterns++)
        warn_of_tie(frozen ? "--freeze" : "--train_only", *patterns, tensor, frozen, log);
}

static bool is_selected(const cz_train_options *options, const cz_freezable *tensor)
{
    const char *const *patterns = options->train_only;
    return !tensor->is_locked && (!patterns || !*patterns || any_matches(patterns, tensor));
}

/* The error names the --freeze pattern that freezes the most of what could have trained. */
static cz_status fail_all_frozen(const cz_train_options *options, const cz_freezable *tensors,
                                 size_t n_tensors, cz_error *err)
{
    size_t n_selected = 0;
    for (size_t i = 0; i < n_tensors; i++)
        n_selected += is_selected(options, &tensors[i]);
    const char *widest = "";
    size_t n_widest = 0;
    for (const char *const *pattern = options->freeze; pattern && *pattern; pattern++) {
        size_t n_taken = 0;
        for (size_t i = 0; i < n_tensors; i++)
            n_taken += is_selected(options, &tensors[i]) && matching_name(*pattern, &tensors[i]);
        if (n_taken > n_widest) {
            widest = *pattern;
            n_widest = n_taken;
        }
    }
    return cz_fail(err, CZ_ERR_CONFIG,
                   "nothing to train, since everything is frozen: --freeze '%s' matches %zu of the "
                   "%zu tensors%s%s; narrow it so that at least one stays trainable",
                   widest, n_widest, n_selected,
                   n_selected == n_tensors ? ""
                   : options->lora_r > 0   ? " that could train"
                                           : " that --train_only leaves",
                   n_widest < n_selected ? ", and other patterns the rest" : "");
}

static size_t count_values(const char *const *values)
{
    size_t count = 0;
    while (values && values[count])
        count++;
    return count;
}

/* The lowest step from `from` on that the flag names, or else `lowest`, if that is lower. */
static uint64_t next_step(const char *const *values, uint64_t from, uint64_t lowest)
{
    for (; values && *values; values++) {
        const uint64_t step = cz_read_timed_pattern(*values).step;
        if (step >= from && step < lowest)
            lowest = step;
    }
    return lowest;
}

typedef struct phaser {
    const cz_train_options *options;
    const cz_freezable *tensors;
    const cz_log *log;
    cz_freezing *out;
} phaser;

/* Makes the changes of one flag at one step. */
static void apply_flag(const phaser *p, bool freezes, uint64_t step, const bool *before, bool *now)
{
    const char *flag = freezes ? "--freeze_at" : "--unfreeze_at";
    const char *const *values = freezes ? p->options->freeze_at : p->options->unfreeze_at;
    for (; values && *values; values++) {
        const cz_timed_pattern change = cz_read_timed_pattern(*values);
        bool has_effect = false;
        if (change.step != step)
            continue;
        for (size_t i = 0; i < p->out->n_tensors; i++) {
            if (p->tensors[i].is_locked || !matching_name(change.pattern, &p->tensors[i]))
                continue;
            warn_of_tie(flag, change.pattern, &p->tensors[i], freezes, p->log);
            has_effect |= before[i] != freezes || now[i] != freezes;
            now[i] = freezes;
        }
        if (!has_effect)
            cz_log_message(p->log, CZ_LOG_WARNING, "%s '%s' has no effect, since all of that %s",
                           flag, *values, freezes ? "is frozen by then" : "trains by then");
    }
}

static void add_phase(const phaser *p, uint64_t step)
{
    cz_freezing *out = p->out;
    bool *before = out->frozen + (out->n_phases - 1) * out->n_tensors;
    bool *now = before + out->n_tensors;
    memcpy(now, before, out->n_tensors);
    apply_flag(p, false, step, before, now);
    apply_flag(p, true, step, before, now);
    if (step == 0)
        memcpy(before, now, out->n_tensors);
    else if (memcmp(before, now, out->n_tensors) != 0)
        out->steps[out->n_phases++] = step;
}

static cz_status check_phase(const phaser *p, size_t phase, cz_error *err)
{
    const size_t n_tensors = p->out->n_tensors;
    if (n_tensors == 0 || memchr(cz_frozen_in(p->out, phase), false, n_tensors))
        return CZ_OK;
    const uint64_t step = p->out->steps[phase];
    if (next_step(p->options->freeze_at, step, UINT64_MAX) != step)
        return fail_all_frozen(p->options, p->tensors, n_tensors, err);
    return cz_fail(err, CZ_ERR_CONFIG,
                   "nothing to train after step %" PRIu64 ", since --freeze_at then leaves "
                   "everything frozen; narrow it, or use --max_steps in its place to stop there",
                   step);
}

cz_status cz_freezing_make(const cz_train_options *options, const cz_freezable *tensors,
                           size_t n_tensors, const cz_log *log, cz_freezing *out, cz_error *err)
{
    *out = (cz_freezing){.n_tensors = n_tensors, .n_phases = 1};
    cz_notes faults = {0};
    check_patterns("--freeze", options->freeze, tensors, n_tensors, &faults);
    check_patterns("--train_only", options->train_only, tensors, n_tensors, &faults);
    check_patterns("--freeze_at", options->freeze_at, tensors, n_tensors, &faults);
    check_patterns("--unfreeze_at", options->unfreeze_at, tensors, n_tensors, &faults);
    CZ_TRY(cz_notes_raise(&faults, err));

    const size_t max_phases =
        1 + count_values(options->freeze_at) + count_values(options->unfreeze_at);
    CZ_TRY(CZ_NEW(out->steps, max_phases, err));
    CZ_TRY(CZ_NEW(out->frozen, max_phases * n_tensors, err));
    for (size_t i = 0; i < n_tensors; i++) {
        const cz_freezable *tensor = &tensors[i];
        out->frozen[i] = !is_selected(options, tensor) || any_matches(options->freeze, tensor);
        warn_of_first_tie(options, tensor, out->frozen[i], log);
    }

    const phaser p = {options, tensors, log, out};
    for (uint64_t step = 0;; step++) {
        step =
            next_step(options->freeze_at, step, next_step(options->unfreeze_at, step, UINT64_MAX));
        if (step == UINT64_MAX)
            break;
        add_phase(&p, step);
    }
    for (size_t phase = 0; phase < out->n_phases; phase++)
        CZ_TRY(check_phase(&p, phase, err));
    return CZ_OK;
}

void cz_freezing_clear(cz_freezing *freezing)
{
    free(freezing->frozen);
    free(freezing->steps);
    *freezing = (cz_freezing){0};
}

size_t cz_phase_after(const cz_freezing *freezing, uint64_t n_steps)
{
    size_t phase = 0;
    while (phase + 1 < freezing->n_phases && freezing->steps[phase + 1] <= n_steps)
        phase++;
    return phase;
}
