#include "train/data/labels.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "core/memory.h"
#include "core/numbers.h"
#include "train/data/builder.h"
#include "train/data/preview.h"

#define MAX_LABELS 65536
#define MAX_LABEL_NBYTES 256
#define MAX_WHOLE 0x1p53
#define SHOWN_LABELS 8

typedef struct cz_label_seen {
    char *name;
    char *folded;
    double value; /* NaN unless it is a whole number. */
    size_t index;
    size_t given; /* Its number among the labels of the options, or CZ_NO_LABEL. */
    size_t first_line;
    size_t n_rows;
} label_seen;

/* One spelling for all that mean the same: 1, 1.0 and "1", or true and "True". */
typedef struct spelling {
    char name[MAX_LABEL_NBYTES + 1]; /* Empty if there is no label. */
    double value;
} spelling;

static cz_status check_length(const cJSON *value, size_t nbytes, cz_error *err)
{
    if (nbytes <= MAX_LABEL_NBYTES)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_FORMAT,
                   "\"%s\" holds %zu bytes, and a label has at most %d; name the labels' column "
                   "with --label_column, or choose another --task",
                   value->string, nbytes, MAX_LABEL_NBYTES);
}

static cz_status spell_word(const cJSON *value, spelling *out, cz_error *err)
{
    const char *text = value->valuestring;
    while (isspace((unsigned char)*text))
        text++;
    size_t nbytes = strlen(text);
    while (nbytes > 0 && isspace((unsigned char)text[nbytes - 1]))
        nbytes--;
    /* No character shrinks to less than a quarter as it is composed. */
    if (nbytes > 4 * (size_t)MAX_LABEL_NBYTES)
        return check_length(value, nbytes, err);
    char *composed;
    CZ_TRY(cz_label_compose(text, nbytes, &composed, err));
    const cz_status status = check_length(value, strlen(composed), err);
    snprintf(out->name, sizeof out->name, "%.*s", MAX_LABEL_NBYTES, composed);
    free(composed);
    CZ_TRY(status);
    if (strcasecmp(out->name, "true") == 0 || strcasecmp(out->name, "false") == 0) {
        for (char *c = out->name; *c; c++)
            *c = (char)tolower((unsigned char)*c);
    }
    return CZ_OK;
}

static bool is_list(const cJSON *value)
{
    const char *text = cJSON_GetStringValue(value);
    if (!text)
        return cJSON_IsArray(value) || cJSON_IsObject(value);
    return text[0] == '[' && cz_ends_with(text, "]") && text[1] &&
           strchr("0123456789'\"]", text[1]);
}

static cz_status spell(const cz_data_reader *reader, const cJSON *value, spelling *out,
                       cz_error *err)
{
    out->name[0] = '\0';
    out->value = NAN;
    if (!value || cJSON_IsNull(value))
        return CZ_OK;
    if (is_list(value))
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "\"%s\" holds a list, and a classifier takes one label a row; keep one, or "
                       "choose another --task",
                       value->string);
    if (cJSON_IsBool(value)) {
        snprintf(out->name, sizeof out->name, "%s", cJSON_IsTrue(value) ? "true" : "false");
        return CZ_OK;
    }
    const char *text = cJSON_GetStringValue(value);
    const bool is_code = text && text[0] == '0' && isdigit((unsigned char)text[1]);
    double number = value->valuedouble;
    if (text && (is_code || !cz_data_number(reader, value, &number) || fabs(number) > MAX_WHOLE))
        return spell_word(value, out, err);
    if (number != floor(number) || fabs(number) > MAX_WHOLE)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "\"%s\" is %g, which looks like a target for regression; a classifier takes "
                       "words or whole numbers. For the scores of two texts, pass --task "
                       "sentence-similarity",
                       value->string, number);
    out->value = number;
    snprintf(out->name, sizeof out->name, "%lld", (long long)number);
    return CZ_OK;
}

/* A data set's own names for its numbers */

/* A trained classifier may call the same classes LABEL_0 or NEGATIVE, and then their numbers count.
 * They cannot where it has one of the names under another number. */
cz_status cz_labels_name_classes(cz_labels *labels, const cJSON *names, cz_error *err)
{
    const cz_dataset_options *options = labels->options;
    labels->goes_by_classes = !options->labels_are_fixed;
    for (const cJSON *item = names ? names->child : NULL; item; item = item->next) {
        const char *name = cJSON_IsString(item) ? item->valuestring : "";
        size_t given;
        CZ_TRY(cz_given_labels_find(&labels->given, options->labels, name, &given, err));
        if (given != CZ_NO_LABEL && (given != labels->classes.count || labels->given.has_numbers))
            labels->goes_by_classes = true;
        CZ_TRY(cz_names_add(&labels->classes, name, err));
    }
    return CZ_OK;
}

static bool is_class(const cz_labels *labels, double value)
{
    return value >= 0 && value < (double)labels->classes.count;
}

/* The labels that the options give */

/* Gives the label's number among them, by its name or else as a position, or CZ_NO_LABEL. */
static cz_status find_given(cz_labels *labels, const char *name, double value, size_t *number,
                            cz_error *err)
{
    const cz_names *names = labels->options->labels;
    CZ_TRY(cz_given_labels_find(&labels->given, names, name, number, err));
    /* Among labels that are numbers themselves, another number cannot stand for a position. */
    if (*number == CZ_NO_LABEL && names && !labels->given.has_numbers && value >= 0 &&
        value < (double)names->count)
        *number = (size_t)value;
    return CZ_OK;
}

static cz_status refuse_unknown(const cz_names *names, const char *name, cz_error *err)
{
    cz_listing known = {0};
    for (size_t i = 0; names && i < names->count; i++)
        cz_listing_add(&known, names->names[i]);
    return cz_fail(err, CZ_ERR_FORMAT,
                   "the label %s is not among those of training, %s; correct it, or train on rows "
                   "that have it",
                   cz_quoted(name).text, cz_listing_text(&known).text);
}

/* Reading */

static cz_status add_label(cz_labels *labels, const spelling *label, size_t given, size_t line,
                           cz_error *err)
{
    if (labels->count == MAX_LABELS)
        return cz_fail(
            err, CZ_ERR_FORMAT,
            "there are more than %s labels; name the labels' column with --label_column, "
            "or choose another --task",
            cz_count_text(MAX_LABELS).text);
    CZ_TRY(CZ_RESERVE(labels->seen, labels->capacity, labels->count + 1, err));
    label_seen *seen = &labels->seen[labels->count];
    *seen = (label_seen){
        .value = label->value, .index = labels->count, .given = given, .first_line = line};
    CZ_TRY(cz_format(&seen->name, err, "%s", label->name));
    labels->count++;
    CZ_TRY(cz_label_fold(seen->name, &seen->folded, err));
    return cz_name_map_put(&labels->indices, seen->name, seen->index, err);
}

cz_status cz_labels_read(cz_labels *labels, const cz_data_reader *reader, const cJSON *value,
                         size_t line, double *index, cz_error *err)
{
    const cz_dataset_options *options = labels->options;
    *index = NAN;
    spelling label;
    CZ_TRY(spell(reader, value, &label, err));
    if (label.name[0] == '\0')
        return CZ_OK;
    size_t found;
    if (!cz_name_map_get(&labels->indices, label.name, &found)) {
        size_t given;
        const bool is_named = labels->goes_by_classes && is_class(labels, label.value);
        const char *name = is_named ? labels->classes.names[(size_t)label.value] : label.name;
        CZ_TRY(find_given(labels, name, is_named ? NAN : label.value, &given, err));
        if (given == CZ_NO_LABEL && options->use == CZ_DATA_TO_PREDICT && label.value == -1)
            return CZ_OK;
        if (given == CZ_NO_LABEL && options->labels_are_fixed)
            return refuse_unknown(options->labels, name, err);
        found = labels->count;
        CZ_TRY(add_label(labels, &label, given, line, err));
    }
    labels->seen[found].n_rows++;
    *index = (double)found;
    return CZ_OK;
}

/* Numbering */

static int compare_values(const void *a, const void *b)
{
    const double x = ((const label_seen *)a)->value;
    const double y = ((const label_seen *)b)->value;
    return (x > y) - (x < y);
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const label_seen *)a)->name, ((const label_seen *)b)->name);
}

static int compare_folded(const void *a, const void *b)
{
    const label_seen *x = a;
    const label_seen *y = b;
    const int order = strcmp(x->folded, y->folded);
    return order != 0 ? order : (x->index > y->index) - (x->index < y->index);
}

static cz_status check_likely_mistakes(cz_labels *labels, size_t n_rows, cz_error *err)
{
    const cz_log *log = labels->options->log;
    qsort(labels->seen, labels->count, sizeof *labels->seen, compare_folded);
    for (size_t i = 1; i < labels->count; i++) {
        const label_seen *a = &labels->seen[i - 1];
        const label_seen *b = &labels->seen[i];
        if (strcmp(a->folded, b->folded) == 0)
            return cz_fail(
                err, CZ_ERR_FORMAT,
                "%s: %s on line %zu and %s on line %zu could be one label or two; spell "
                "them alike, or make them differ in more than the case or form of a letter",
                labels->path, cz_quoted(a->name).text, a->first_line, cz_quoted(b->name).text,
                b->first_line);
    }
    if (labels->count > 3 && cz_name_map_get(&labels->indices, "-1", NULL) &&
        !cz_name_map_get(&labels->indices, "-2", NULL))
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s: -1 could be a label, or mark rows that have none; give that label "
                       "another name, or leave those cells empty",
                       labels->path);
    if (cz_labels_are_sparse(labels, n_rows))
        cz_log_message(log, CZ_LOG_WARNING,
                       "%s: %s rows have %s labels; check --label_column and --task", labels->path,
                       cz_count_text(n_rows).text, cz_count_text(labels->count).text);
    return CZ_OK;
}

static bool number_as_given(const cz_labels *labels, size_t *numbers)
{
    const cz_names *given = labels->options->labels;
    bool fits = given && given->count > 1;
    for (size_t i = 0; i < labels->count && fits; i++) {
        numbers[i] = labels->seen[i].given;
        fits = numbers[i] != CZ_NO_LABEL;
    }
    return fits;
}

/* Also a class that no row has keeps its number. */
static bool number_as_classes(const cz_labels *labels, size_t *numbers)
{
    for (size_t i = 0; i < labels->count; i++) {
        if (!is_class(labels, labels->seen[i].value))
            return false;
        numbers[i] = (size_t)labels->seen[i].value;
    }
    return labels->count > 1;
}

static cz_status number_in_order(cz_labels *labels, size_t n_rows, size_t *numbers, cz_names *names,
                                 cz_error *err)
{
    if (labels->count < 2)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s has %s%s, and a classifier needs two; give %srows with others",
                       labels->path, labels->count == 0 ? "no label" : "only the label ",
                       labels->count == 0 ? "" : cz_quoted(labels->seen[0].name).text,
                       labels->options->max_rows > 0 ? "more samples, or " : "");
    CZ_TRY(check_likely_mistakes(labels, n_rows, err));
    bool are_numbers = true;
    for (size_t i = 0; i < labels->count; i++)
        are_numbers &= !isnan(labels->seen[i].value);
    qsort(labels->seen, labels->count, sizeof *labels->seen,
          are_numbers ? compare_values : compare_names);
    for (size_t i = 0; i < labels->count; i++) {
        numbers[labels->seen[i].index] = i;
        CZ_TRY(cz_names_add(names, labels->seen[i].name, err));
    }
    return CZ_OK;
}

static cz_status log_labels(const cz_labels *labels, const cz_names *names, const size_t *numbers,
                            cz_error *err)
{
    size_t n_rows[SHOWN_LABELS] = {0};
    for (size_t i = 0; i < labels->count; i++) {
        const size_t number = numbers[labels->seen[i].index];
        if (number < SHOWN_LABELS)
            n_rows[number] += labels->seen[i].n_rows;
    }
    cz_string list = {0};
    cz_status status = CZ_OK;
    for (size_t i = 0; i < cz_min(names->count, SHOWN_LABELS) && status == CZ_OK; i++)
        status = cz_string_format(&list, err, "%s%zu %s (%s)", i > 0 ? ", " : "", i,
                                  cz_quoted(names->names[i]).text, cz_count_text(n_rows[i]).text);
    if (status == CZ_OK && labels->count > 0)
        cz_log_message(labels->options->log, CZ_LOG_INFO, "%s: %s labels, with their rows: %s%s",
                       labels->path, cz_count_text(names->count).text, list.data,
                       names->count > SHOWN_LABELS ? ", ..." : "");
    free(list.data);
    return status;
}

cz_status cz_labels_finish(cz_labels *labels, cz_dataset *dataset, cz_error *err)
{
    cz_names names = {0};
    size_t *numbers = NULL;
    cz_status status;

    CZ_TRY(CZ_NEW(numbers, labels->count, err));
    const cz_names *known = number_as_given(labels, numbers)     ? labels->options->labels
                            : number_as_classes(labels, numbers) ? &labels->classes
                                                                 : NULL;
    if (known) {
        for (size_t i = 0; i < known->count; i++)
            CZ_TRY_CLEANUP(cz_names_add(&names, known->names[i], err));
    } else {
        const size_t n_rows = cz_dataset_describe(dataset)->n_rows;
        CZ_TRY_CLEANUP(number_in_order(labels, n_rows, numbers, &names, err));
    }
    CZ_TRY_CLEANUP(log_labels(labels, &names, numbers, err));
    cz_dataset_set_labels(dataset, names, numbers, labels->count);
    return CZ_OK;

cleanup:
    free(numbers);
    cz_names_clear(&names);
    return status;
}

void cz_labels_clear(cz_labels *labels)
{
    cz_name_map_clear(&labels->indices);
    for (size_t i = 0; i < labels->count; i++) {
        free(labels->seen[i].folded);
        free(labels->seen[i].name);
    }
    cz_names_clear(&labels->classes);
    cz_given_labels_clear(&labels->given);
    free(labels->seen);
    *labels = (cz_labels){0};
}
