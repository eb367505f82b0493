#include "train/model/rotary.h"

#include <math.h>

#include "train/model/members.h"

#define MIN_FACTOR 1e-6
#define MAX_FACTOR 1e12

static cz_status read_required(const cJSON *parameters, const char *key, double *out, cz_error *err)
{
    const cJSON *member = cz_member_find(parameters, key);
    if (!member)
        return cz_fail(err, CZ_ERR_CONFIG, "\"%s\" lacks \"%s\", which its type needs; add it",
                       parameters->string, key);
    return cz_member_number(member, MIN_FACTOR, MAX_FACTOR, out, err);
}

static cz_status read_llama3(const cJSON *root, const cJSON *parameters, cz_rotary *out,
                             cz_error *err)
{
    const char *key = "original_max_position_embeddings";
    const cJSON *length =
        cz_member_find_set(cz_member_find_set(root, key) ? root : parameters, key);
    CZ_TRY(cz_member_number(length, 1, MAX_FACTOR, &out->original_length, err));
    CZ_TRY(read_required(parameters, "low_freq_factor", &out->few_rotations, err));
    CZ_TRY(read_required(parameters, "high_freq_factor", &out->many_rotations, err));
    if (out->many_rotations < out->few_rotations)
        return cz_member_refuse(cz_member_find(parameters, "high_freq_factor"), CZ_ERR_CONFIG,
                                "make it more than \"low_freq_factor\"", err);
    return CZ_OK;
}

static const cJSON *find_in_either(const cJSON *parameters, const cJSON *root, const char *key)
{
    return cz_member_find_set(cz_member_find_set(parameters, key) ? parameters : root, key);
}

/* Parameters for each type of layer are objects within the object. */
static bool is_flat_object(const cJSON *parameters)
{
    for (const cJSON *member = parameters->child; member; member = member->next) {
        if (cJSON_IsObject(member))
            return false;
    }
    return cJSON_IsObject(parameters);
}

cz_status cz_rotary_read(const cJSON *root, size_t n_positions, cz_rotary *out, cz_error *err)
{
    *out = (cz_rotary){.theta = 10000, .factor = 1};
    const cJSON *parameters = cz_member_find(root, "rope_scaling");
    if (!parameters || cz_member_is_off(parameters))
        parameters = cz_member_find_set(root, "rope_parameters");
    if (parameters && !is_flat_object(parameters))
        return cz_member_refuse(parameters, CZ_ERR_UNSUPPORTED,
                                "czero needs one object of parameters for all layers", err);

    const cJSON *fraction = find_in_either(parameters, root, "partial_rotary_factor");
    if (fraction && !(cJSON_IsNumber(fraction) && fraction->valuedouble == 1))
        return cz_member_refuse(fraction, CZ_ERR_UNSUPPORTED,
                                "czero rotates whole heads, so choose a model that does", err);
    CZ_TRY(cz_member_number(find_in_either(parameters, root, "rope_theta"), 1, MAX_FACTOR,
                            &out->theta, err));

    const cJSON *type = cz_member_find(parameters, "rope_type");
    if (!type)
        type = cz_member_find(parameters, "type");
    if (!parameters || !type || cz_member_is(type, "default"))
        return CZ_OK;
    if (!cz_member_is(type, "linear") && !cz_member_is(type, "llama3"))
        return cz_member_refuse(type, CZ_ERR_UNSUPPORTED,
                                "choose a model whose rotary scaling is \"default\", \"linear\" or "
                                "\"llama3\", the kinds that czero has",
                                err);
    CZ_TRY(read_required(parameters, "factor", &out->factor, err));
    if (cz_member_is(type, "linear"))
        return CZ_OK;
    out->original_length = (double)n_positions;
    return read_llama3(root, parameters, out, err);
}

void cz_rotary_frequencies(const cz_rotary *rotary, size_t head_width, float *out)
{
    for (size_t i = 0; i < head_width / 2; i++) {
        /* In fp32, as transformers has it: far positions magnify the last bit. */
        const float plain = 1 / powf((float)rotary->theta, (float)(2 * i) / (float)head_width);
        const double rotations = rotary->original_length * plain / (2 * M_PI);
        double kept = 0;
        if (rotations > rotary->many_rotations)
            kept = 1;
        else if (rotations > rotary->few_rotations)
            kept = (rotations - rotary->few_rotations) /
                   (rotary->many_rotations - rotary->few_rotations);
        out[i] = (float)((1 - kept) * plain / rotary->factor + kept * plain);
    }
}
