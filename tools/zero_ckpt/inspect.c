#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/find.h"
#include "core/dtype.h"
#include "core/json.h"
#include "core/numbers.h"
#include "core/text.h"
#include "tools/cli/statistics.h"
#include "tools/zero_ckpt/commands.h"
#include "tools/zero_ckpt/input.h"

#define MAX_NAME_COLUMNS 72

typedef struct inspection {
    cz_ckpt_input input;
    cz_statistics stats;
    cz_names tags; /* Of the folder that was named. */
    char tag[NAME_MAX + 1];
} inspection;

/* The files hold fp32 values either way. */
static bool had_8bit_state(const cz_ckpt *ckpt)
{
    const cJSON *state = cz_json_get(cz_json_get(ckpt->config, "czero"), "optimizer_state");
    return cJSON_IsString(state) && strcmp(state->valuestring, "8bit") == 0;
}

static void print_json_list(const char *key, const cz_names *names)
{
    printf("  \"%s\": [", key);
    for (size_t i = 0; i < names->count; i++) {
        fputs(i > 0 ? ", " : "", stdout);
        cz_print_json_text(names->names[i]);
    }
    printf("],\n");
}

static void print_json_member(const char *key, const char *text)
{
    printf("  \"%s\": ", key);
    cz_print_json_text(text);
    printf(",\n");
}

static void print_json_tensor(const cz_entry *entry)
{
    printf("    {\"name\": ");
    cz_print_json_text(entry->name);
    printf(", \"shape\": %s, \"dtype\": \"%s\", \"trainable\": %s, \"kind\": ",
           cz_shape_text(&entry->shape).text, cz_dtype_name(entry->dtype),
           entry->kind == CZ_KIND_UNKNOWN     ? "null"
           : entry->kind == CZ_KIND_TRAINABLE ? "true"
                                              : "false");
    cz_print_json_text(entry->kind == CZ_KIND_UNKNOWN ? NULL : cz_kind_name(entry->kind));
    printf(", \"tied_to\": ");
    cz_print_json_text(entry->tied_to);
    printf(", \"origin\": ");
    cz_print_json_text(entry->origin);
    printf("}");
}

static void print_json(const inspection *s)
{
    const cz_ckpt *ckpt = s->input.ckpt;
    printf("{\n");
    print_json_member("path", cz_ckpt_input_path(&s->input));
    if (ckpt) {
        print_json_member("writer", ckpt->writer);
        print_json_member("tag", s->tag);
        print_json_list("tags", &s->tags);
        printf("  \"step\": %" PRIu64 ",\n  \"skipped_steps\": %" PRIu64 ",\n", ckpt->run.n_steps,
               ckpt->run.n_skipped);
        printf("  \"stage\": %d,\n  \"ranks\": %zu,\n", ckpt->stage, ckpt->n_ranks);
        printf("  \"pipeline_stages\": %zu,\n", cz_max(ckpt->n_pipeline_stages, 1));
        print_json_member("weight_dtype", cz_dtype_name(ckpt->run.weight_dtype));
        printf("  \"has_moments\": %s,\n", cz_ckpt_input_has_moments(&s->input) ? "true" : "false");
        print_json_member("optimizer_state", had_8bit_state(ckpt) ? "8bit" : "fp32");
        printf("  \"trainable_elements\": %zu,\n", s->stats.numel[CZ_KIND_TRAINABLE]);
        print_json_list("missing", &ckpt->missing);
        print_json_member("doubt", ckpt->doubt);
    }
    printf("  \"elements\": %zu,\n  \"tensors\": [", s->stats.total_numel);
    const char *separator = "\n";
    for (size_t i = 0; i < cz_table_n_entries(s->input.table); i++) {
        const cz_entry *entry = cz_table_entry(s->input.table, i);
        if (entry->role != CZ_ROLE_WEIGHT)
            continue;
        fputs(separator, stdout);
        print_json_tensor(entry);
        separator = ",\n";
    }
    printf("\n  ]\n}\n");
}

static void print_run(const inspection *s)
{
    const cz_ckpt *ckpt = s->input.ckpt;
    printf("writer    ");
    cz_print_cell(ckpt->writer, 0);
    printf("\ntags      ");
    for (size_t i = 0; i < s->tags.count; i++) {
        fputs(i > 0 ? ", " : "", stdout);
        cz_print_cell(s->tags.names[i], 0);
    }
    printf("\nstep      %" PRIu64, ckpt->run.n_steps);
    if (ckpt->run.n_skipped > 0)
        printf(", %" PRIu64 " of them skipped", ckpt->run.n_skipped);
    printf("\nlayout    stage %d, %zu rank%s", ckpt->stage, ckpt->n_ranks,
           ckpt->n_ranks == 1 ? "" : "s");
    if (ckpt->n_pipeline_stages > 1)
        printf(" in %zu pipeline stages", ckpt->n_pipeline_stages);
    printf(", %s weights, %s moments%s\n", cz_dtype_name(ckpt->run.weight_dtype),
           cz_ckpt_input_has_moments(&s->input) ? "with" : "without",
           had_8bit_state(ckpt) ? ", from 8-bit state" : "");
    printf("sources   ");
    cz_statistics_print_origins(&s->stats, stdout);
    printf("\n");
    if (ckpt->doubt)
        printf("doubt     %s\n", ckpt->doubt);
}

static void print_tensors(const cz_ckpt_input *input)
{
    size_t name_width = 0;
    size_t shape_width = 0;
    for (size_t i = 0; i < cz_table_n_entries(input->table); i++) {
        const cz_entry *entry = cz_table_entry(input->table, i);
        name_width = cz_max(name_width, cz_min(strlen(entry->name), MAX_NAME_COLUMNS));
        shape_width = cz_max(shape_width, strlen(cz_shape_text(&entry->shape).text));
    }
    for (size_t i = 0; i < cz_table_n_entries(input->table); i++) {
        const cz_entry *entry = cz_table_entry(input->table, i);
        if (entry->role != CZ_ROLE_WEIGHT)
            continue;
        cz_print_cell(entry->name, name_width);
        printf("  %-*s  %s", (int)shape_width, cz_shape_text(&entry->shape).text,
               cz_dtype_name(entry->dtype));
        if (entry->kind != CZ_KIND_UNKNOWN)
            printf("  %s", cz_kind_name(entry->kind));
        if (entry->tied_to) {
            printf("  tied to ");
            cz_print_cell(entry->tied_to, 0);
        }
        printf("\n");
    }
    for (size_t i = 0; input->ckpt && i < input->ckpt->missing.count; i++) {
        cz_print_cell(input->ckpt->missing.names[i], name_width);
        printf("  missing: the files hold no values\n");
    }
}

static void print_text(const inspection *s)
{
    printf("path      ");
    cz_print_cell(cz_ckpt_input_path(&s->input), 0);
    printf("\n");
    if (s->input.ckpt)
        print_run(s);
    printf("tensors   %zu, %zu of them tied to others\n", s->stats.n_names, s->stats.n_ties);
    printf("elements  %s", cz_count_text(s->stats.total_numel).text);
    if (s->input.ckpt)
        printf(", %s of them trained", cz_count_text(s->stats.numel[CZ_KIND_TRAINABLE]).text);
    printf("\n\n");
    print_tensors(&s->input);
}

static cz_status find_tags(const char *path, inspection *s, cz_error *err)
{
    char real[PATH_MAX];
    const char *dir = s->input.ckpt->dir;
    snprintf(s->tag, sizeof s->tag, "%s", cz_base_name(realpath(dir, real) ? real : dir));
    CZ_TRY(cz_list_tags(cz_system_fs(), path, &s->tags, err));
    return s->tags.count > 0 ? CZ_OK : cz_names_add(&s->tags, s->tag, err);
}

cz_status cz_inspect(const cz_ckpt_args *request, bool *is_good, cz_error *err)
{
    inspection s = {0};
    cz_status status;

    CZ_TRY(cz_ckpt_input_open(request->paths[0], request->tags[0], &s.input, err));
    s.stats = cz_statistics_of(s.input.table);
    CZ_TRY_CLEANUP(s.input.ckpt ? find_tags(request->paths[0], &s, err) : CZ_OK);
    if (request->json)
        print_json(&s);
    else
        print_text(&s);
    *is_good = true;

cleanup:
    cz_names_clear(&s.tags);
    cz_ckpt_input_close(&s.input);
    return status;
}
