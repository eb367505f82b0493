#include "train/model/rotary.h"

#include <math.h>

#include "train/model/members.h"
#include "train/model/standard_keys.h"

#define MIN_FACTOR 1e-6
#define MAX_FACTOR 1e12
#define ORIGINAL_LENGTH "original_max_position_embeddings"

/* A kind of scaling at work. The frequencies start as the plain ones. */
typedef struct scaling {
    const cz_rotary_keys *keys;
    const cJSON *type;
    double theta;
    size_t original_length; /* Of the rows in pretraining. */
    cz_rotary *out;
} scaling;

static const cJSON *find(const cz_rotary_keys *keys, const char *key)
{
    const cJSON *member = cz_member_find_set(keys->objects[0], key);
    return member ? member : cz_member_find_set(keys->objects[1], key);
}

static const cJSON *find_or_in_root(const cz_rotary_keys *keys, const char *key,
                                    const char *root_key)
{
    const cJSON *member = find(keys, key);
    return member ? member : cz_member_find_set(keys->root, root_key);
}

static cz_status require(const scaling *s, const char *key, cz_error *err)
{
    if (find(s->keys, key))
        return CZ_OK;
    return cz_fail(err, CZ_ERR_CONFIG, "the rotary scaling \"%s\" lacks \"%s\"; add it",
                   s->type->valuestring, key);
}

static cz_status read_optional(const scaling *s, const char *key, double *out, cz_error *err)
{
    return cz_member_number(find(s->keys, key), MIN_FACTOR, MAX_FACTOR, out, err);
}

static cz_status read_required(const scaling *s, const char *key, double *out, cz_error *err)
{
    CZ_TRY(require(s, key, err));
    return read_optional(s, key, out, err);
}

/* How many times longer the rows may be than in pretraining. */
static cz_status read_extension(const scaling *s, double *factor, cz_error *err)
{
    *factor = (double)s->keys->n_positions / (double)s->original_length;
    return read_optional(s, "factor", factor, err);
}

/* Slows a rotation by `factor`, but for the share `kept`. */
static void slow_down(float *frequency, double factor, double kept)
{
    *frequency = (float)((1 - kept) * *frequency / factor + kept * *frequency);
}

static double ramp(double x, double low, double high)
{
    if (x <= low)
        return 0;
    return x >= high ? 1 : (x - low) / (high - low);
}

static cz_status scale_linearly(const scaling *s, cz_error *err)
{
    double factor = 1;
    CZ_TRY(read_required(s, "factor", &factor, err));
    for (size_t i = 0; i < s->out->n_pairs; i++)
        slow_down(&s->out->frequencies[i], factor, 0);
    return CZ_OK;
}

/* It slows the pairs that make few rotations within the original length. */
static cz_status scale_as_llama3(const scaling *s, cz_error *err)
{
    double factor = 1;
    double few = 0;
    double many = 0;
    CZ_TRY(read_required(s, "factor", &factor, err));
    CZ_TRY(read_required(s, "low_freq_factor", &few, err));
    CZ_TRY(read_required(s, "high_freq_factor", &many, err));
    if (many < few)
        return cz_member_refuse(find(s->keys, "high_freq_factor"), CZ_ERR_CONFIG,
                                "make it more than \"low_freq_factor\"", err);
    for (size_t i = 0; i < s->out->n_pairs; i++) {
        const double rotations = (double)s->original_length * s->out->frequencies[i] / (2 * M_PI);
        slow_down(&s->out->frequencies[i], factor, ramp(rotations, few, many));
    }
    return CZ_OK;
}

/* The pair, as a real number, that makes so many rotations within the original length. */
static double pair_that_makes(const scaling *s, double rotations)
{
    const double period = (double)s->original_length / (2 * M_PI * rotations);
    return (double)s->out->n_pairs * log(period) / log(s->theta);
}

static cz_status read_yarn_scale(const scaling *s, double factor, cz_error *err)
{
    const double growth = 0.1 * log(fmax(factor, 1));
    double above = 0;
    double below = 0;
    CZ_TRY(cz_member_number(find(s->keys, "mscale"), 0, MAX_FACTOR, &above, err));
    CZ_TRY(cz_member_number(find(s->keys, "mscale_all_dim"), 0, MAX_FACTOR, &below, err));
    s->out->scale =
        above > 0 && below > 0 ? (1 + above * growth) / (1 + below * growth) : 1 + growth;
    return read_optional(s, "attention_factor", &s->out->scale, err);
}

/* As Llama 3, but the ramp is straight in the pair's index. */
static cz_status scale_by_yarn(const scaling *s, cz_error *err)
{
    double factor = 1;
    double many = 32;
    double few = 1;
    bool truncates = true;
    CZ_TRY(read_extension(s, &factor, err));
    CZ_TRY(read_optional(s, "beta_fast", &many, err));
    CZ_TRY(read_optional(s, "beta_slow", &few, err));
    CZ_TRY(cz_member_flag(find(s->keys, "truncate"), &truncates, err));
    if (many < few)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "\"beta_fast\" is %g, below \"beta_slow\", %g; make it the larger", many,
                       few);
    const double first = pair_that_makes(s, many);
    const double last = pair_that_makes(s, few);
    const double low = fmax(truncates ? floor(first) : first, 0);
    const double high = fmin(truncates ? ceil(last) : last, 2 * (double)s->out->n_pairs - 1);
    for (size_t i = 0; i < s->out->n_pairs; i++)
        slow_down(&s->out->frequencies[i], factor, 1 - ramp((double)i, low, high));
    return read_yarn_scale(s, factor, err);
}

/* `out` may be the plain frequencies themselves. */
static cz_status slow_each_pair(const scaling *s, const char *key, float *out, cz_error *err)
{
    CZ_TRY(require(s, key, err));
    const cJSON *factors = find(s->keys, key);
    const size_t n_pairs = s->out->n_pairs;
    const cJSON *factor = cJSON_IsArray(factors) ? factors->child : NULL;
    size_t count = 0;
    for (; factor && count < n_pairs; factor = factor->next, count++) {
        if (!cJSON_IsNumber(factor) || factor->valuedouble < MIN_FACTOR)
            break;
        out[count] = (float)(s->out->frequencies[count] / factor->valuedouble);
    }
    if (count == n_pairs && !factor)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_CONFIG,
                   "\"%s\" does not fit the %zu pairs that rotate; give a positive number for each",
                   key, n_pairs);
}

static cz_status scale_by_longrope(const scaling *s, cz_error *err)
{
    cz_rotary *out = s->out;
    double factor = 1;
    CZ_TRY(slow_each_pair(s, "long_factor", out->frequencies + out->n_pairs, err));
    CZ_TRY(slow_each_pair(s, "short_factor", out->frequencies, err));
    CZ_TRY(read_extension(s, &factor, err));
    out->longest_short_row = s->original_length;
    if (factor > 1 && s->original_length > 1)
        out->scale = sqrt(1 + log(factor) / log((double)s->original_length));
    return read_optional(s, "attention_factor", &out->scale, err);
}

static cz_status apply(const scaling *s, cz_error *err)
{
    const cJSON *type = s->type;
    const bool is_old_name = cz_member_is(type, "su") || cz_member_is(type, "yarn");
    if (!type || cz_member_is(type, "default"))
        return CZ_OK;
    if (cz_member_is(type, "longrope") || (is_old_name && s->keys->is_like_phi))
        return scale_by_longrope(s, err);
    if (cz_member_is(type, "linear"))
        return scale_linearly(s, err);
    if (cz_member_is(type, "llama3"))
        return scale_as_llama3(s, err);
    if (cz_member_is(type, "yarn"))
        return scale_by_yarn(s, err);
    return cz_member_refuse(type, CZ_ERR_UNSUPPORTED,
                            "choose a model whose rotary scaling is \"default\", \"linear\", "
                            "\"llama3\", \"yarn\" or \"longrope\", the kinds that czero has",
                            err);
}

static cz_status count_pairs(const cz_rotary_keys *keys, size_t *n_pairs, cz_error *err)
{
    const cJSON *member = find_or_in_root(keys, "partial_rotary_factor", "partial_rotary_factor");
    double fraction = 1;
    CZ_TRY(cz_member_number(member, 0, 1, &fraction, err));
    if (fraction != 1 && !keys->is_like_phi)
        return cz_member_refuse(member, CZ_ERR_UNSUPPORTED,
                                "this family rotates whole heads, so remove the key", err);
    const size_t width = (size_t)((double)keys->head_width * fraction);
    if (width == 0 || width % 2 != 0 || width > 2 * CZ_MAX_ROTARY_PAIRS)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "\"head_dim\" is %zu, of which %zu would rotate; as they do so in pairs, "
                       "make that an even number from 2 to %zu",
                       keys->head_width, width, 2 * CZ_MAX_ROTARY_PAIRS);
    *n_pairs = width / 2;
    return CZ_OK;
}

/* Parameters for each type of layer are objects within the object. */
static cz_status check_flat(const cJSON *parameters, cz_error *err)
{
    bool is_flat = !parameters || cJSON_IsObject(parameters);
    for (const cJSON *member = parameters ? parameters->child : NULL; member; member = member->next)
        is_flat &= !cJSON_IsObject(member);
    if (is_flat)
        return CZ_OK;
    return cz_member_refuse(parameters, CZ_ERR_UNSUPPORTED, "make it one object of parameters",
                            err);
}

cz_status cz_rotary_read(const cz_rotary_keys *keys, cz_rotary *out, cz_error *err)
{
    scaling s = {keys, NULL, keys->theta, keys->n_positions, out};
    *out = (cz_rotary){.scale = 1};
    CZ_TRY(check_flat(keys->objects[0], err));
    CZ_TRY(check_flat(keys->objects[1], err));
    CZ_TRY(count_pairs(keys, &out->n_pairs, err));
    CZ_TRY(cz_member_number(find_or_in_root(keys, "rope_theta", keys->theta_key), 1, MAX_FACTOR,
                            &s.theta, err));
    CZ_TRY(cz_member_size(find(keys, ORIGINAL_LENGTH), CZ_MAX_EMBEDDINGS, &s.original_length, err));
    if (keys->original_length > 0)
        s.original_length = keys->original_length;
    s.type = find(keys, find(keys, "rope_type") ? "rope_type" : "type");
    /* In fp32, as transformers has it: far positions magnify the last bit. */
    for (size_t i = 0; i < out->n_pairs; i++)
        out->frequencies[i] = 1 / powf((float)s.theta, (float)i / (float)out->n_pairs);
    return apply(&s, err);
}

cz_status cz_rotary_find_keys(const cJSON *root, size_t head_width, size_t n_positions,
                              cz_rotary_keys *out, cz_error *err)
{
    const cJSON *parameters = cz_member_find(root, "rope_scaling");
    if (!parameters || cz_member_is_off(parameters))
        parameters = cz_member_find_set(root, "rope_parameters");
    *out = (cz_rotary_keys){
        .root = root,
        .objects = {parameters},
        .theta_key = "rope_theta",
        .theta = 10000,
        .head_width = head_width,
        .n_positions = n_positions,
    };
    return cz_member_size(cz_member_find_set(root, ORIGINAL_LENGTH), CZ_MAX_EMBEDDINGS,
                          &out->original_length, err);
}
