#include "train/setup/advice.h"

#include "train/setup/tuning.h"

/* Ways to need less. Each costs more speed than all before it, so that sets of them, as bits, are
 * in the order of their cost too. */
typedef enum remedy {
    AUTO_RATIO,
    ONE_EVAL_ROW,
    ONE_PASS,
    SHARD_GRADIENTS,
    SHARD_ALL,
    ONE_ROW,
    RECOMPUTE,
    OFFLOAD_STATE,
    OFFLOAD_WEIGHTS,
    STATE_ON_DISK,
    WEIGHTS_ON_DISK,
    N_REMEDIES,
} remedy;

#define N_SETS (1U << N_REMEDIES)

static const char *const remedy_texts[N_REMEDIES] = {
    [AUTO_RATIO] = "\"ratio\": \"auto\" in offload_optimizer",
    [ONE_EVAL_ROW] = "--per_device_eval_batch_size 1",
    [ONE_PASS] = "a larger batch in place of the accumulation",
    [SHARD_GRADIENTS] = "ZeRO stage 2",
    [SHARD_ALL] = "ZeRO stage 3",
    [ONE_ROW] = "--per_device_train_batch_size 1 and more accumulation",
    [RECOMPUTE] = "--gradient_checkpointing",
    [OFFLOAD_STATE] = "offload_optimizer, as in configs/offload.json, at \"ratio\": \"auto\"",
    [OFFLOAD_WEIGHTS] = "offload_param in stage 3",
    [STATE_ON_DISK] = "\"device\": \"nvme\" and an nvme_path in offload_optimizer",
    [WEIGHTS_ON_DISK] = "\"device\": \"nvme\" and an nvme_path in stage 3's offload_param",
};

/* Gives a step the same rows in other micro-batches. */
static void rebatch(cz_workload *workload, size_t n_rows)
{
    cz_settings *settings = &workload->settings;
    settings->accumulation_steps = settings->accumulation_steps * workload->train.n_rows / n_rows;
    workload->train.n_rows = n_rows;
    if (!workload->names_accumulation_dtype)
        settings->accumulation_dtype =
            settings->accumulation_steps > 1 ? CZ_FP32 : settings->weight_dtype;
}

/* These three return false if the remedy cannot help, and then leave the workload in any state. */
static bool change_batch(cz_workload *workload, remedy chosen)
{
    const size_t example_rows = cz_task_rows_an_example(workload->inputs->config.task);
    const size_t n_rows = workload->train.n_rows;
    const size_t step_rows = n_rows * workload->settings.accumulation_steps;
    if (chosen == ONE_EVAL_ROW) {
        const bool helps = workload->eval.n_rows > example_rows;
        workload->eval.n_rows = example_rows;
        return helps;
    }
    const size_t new_rows = chosen == ONE_ROW ? example_rows : step_rows;
    if (n_rows == 0 || new_rows == n_rows ||
        cz_model_check_batch_size(new_rows, workload->train.row_length, NULL) != CZ_OK)
        return false;
    rebatch(workload, new_rows);
    return chosen == ONE_ROW || workload->inputs->split.n_cuts == 0;
}

static bool change_offload(cz_settings *settings, bool on_gpu, remedy chosen)
{
    const bool of_weights = chosen == OFFLOAD_WEIGHTS || chosen == WEIGHTS_ON_DISK;
    const cz_offload_device device = chosen >= STATE_ON_DISK ? CZ_OFFLOAD_NVME : CZ_OFFLOAD_CPU;
    cz_offload_device *key = of_weights ? &settings->offload_param : &settings->offload_optimizer;
    /* On a GPU the others add to OFFLOAD_STATE, for the sake of its ratio. */
    const bool is_possible =
        on_gpu ? chosen == OFFLOAD_STATE || settings->offload_optimizer : device == CZ_OFFLOAD_NVME;
    if (!is_possible || *key >= device)
        return false;
    *key = device;
    settings->has_auto_ratio |= chosen == OFFLOAD_STATE;
    if (of_weights || settings->stage == 0)
        settings->stage = of_weights ? 3 : 2;
    return true;
}

static bool apply(cz_workload *workload, remedy chosen)
{
    cz_settings *settings = &workload->settings;
    bool helps = false;
    switch (chosen) {
    case AUTO_RATIO:
        helps = workload->on_gpu && settings->offload_optimizer && !settings->has_auto_ratio;
        settings->has_auto_ratio = true;
        return helps;
    case SHARD_GRADIENTS:
    case SHARD_ALL: {
        const int stage = chosen == SHARD_ALL ? 3 : 2;
        helps = workload->n_ranks > 1 && settings->stage < stage;
        settings->stage = stage;
        return helps;
    }
    case RECOMPUTE:
        helps = !workload->checkpointing && workload->train.n_rows > 0;
        workload->checkpointing = true;
        return helps;
    case ONE_EVAL_ROW:
    case ONE_PASS:
    case ONE_ROW:
        return change_batch(workload, chosen);
    default:
        return change_offload(settings, workload->on_gpu, chosen);
    }
}

static bool has(unsigned set, remedy member)
{
    return set >> member & 1;
}

/* False if a smaller set does the same. */
static bool apply_all(cz_workload *workload, unsigned set)
{
    if ((has(set, ONE_PASS) && has(set, ONE_ROW)) ||
        (has(set, SHARD_GRADIENTS) && has(set, SHARD_ALL)))
        return false;
    for (remedy each = 0; each < N_REMEDIES; each++) {
        if (has(set, each) && !apply(workload, each))
            return false;
    }
    return true;
}

/* What the pipeline's largest stage needs of a GPU and a disk, and of RAM for each rank that shares
 * it. Unless those are all the ranks, their pipeline stages are not known, and each counts as the
 * largest. */
static cz_status weigh_stages(cz_workload workload, cz_room room, cz_footprint *out, cz_error *err)
{
    const size_t n_cuts = workload.inputs->split.n_cuts;
    size_t total_host_nbytes = 0;
    *out = (cz_footprint){0};
    for (workload.pipeline_stage = 0;
         workload.pipeline_stage <= n_cuts && cz_fits_gpu(out, room.gpu_nbytes);
         workload.pipeline_stage++) {
        cz_footprint stage;
        CZ_TRY(cz_tune(&workload, room.gpu_nbytes, &stage, err));
        out->gpu_nbytes = cz_max(out->gpu_nbytes, stage.gpu_nbytes);
        out->host_nbytes = cz_max(out->host_nbytes, stage.host_nbytes);
        out->disk_nbytes = cz_max(out->disk_nbytes, stage.disk_nbytes);
        total_host_nbytes += stage.host_nbytes;
    }
    if (room.n_sharing == (n_cuts + 1) * workload.n_ranks)
        out->host_nbytes = cz_divide_up(total_host_nbytes, n_cuts + 1);
    return CZ_OK;
}

typedef struct finding {
    bool fits;
    bool fits_gpu; /* Some set does, be the RAM too small or not. */
    unsigned set;
    cz_footprint footprint;
} finding;

/* Finds the first set below `end` that fits. */
static cz_status find_mildest(const cz_workload *workload, cz_room room, unsigned end, finding *out,
                              cz_error *err)
{
    *out = (finding){0};
    for (unsigned set = 0; set < end && !out->fits; set++) {
        cz_workload changed = *workload;
        if (!apply_all(&changed, set))
            continue;
        CZ_TRY(weigh_stages(changed, room, &out->footprint, err));
        const bool fits_gpu = cz_fits_gpu(&out->footprint, room.gpu_nbytes);
        out->fits_gpu |= fits_gpu;
        out->fits = fits_gpu && out->footprint.host_nbytes <= room.host_nbytes;
        out->set = set;
    }
    return CZ_OK;
}

/* `first` is a change that goes with the set's, or NULL. */
static cz_status describe(const finding *found, cz_room room, const char *first, cz_string *advice,
                          cz_error *err)
{
    const cz_footprint *footprint = &found->footprint;
    const size_t nbytes =
        room.n_sharing ? room.n_sharing * footprint->host_nbytes : footprint->gpu_nbytes;
    CZ_TRY(cz_string_format(advice, err, "in %s", cz_bytes_text((double)nbytes).text));
    if (footprint->disk_nbytes > 0)
        CZ_TRY(cz_string_format(advice, err, " and %s a rank on the disk",
                                cz_bytes_text((double)footprint->disk_nbytes).text));
    if (first)
        CZ_TRY(cz_string_format(advice, err, ", with %s", first));
    const char *joint = first ? ", and with " : ", with ";
    for (remedy each = 0; each < N_REMEDIES; each++) {
        if (!has(found->set, each))
            continue;
        CZ_TRY(cz_string_format(advice, err, "%s%s", joint, remedy_texts[each]));
        joint = ", and with ";
    }
    return CZ_OK;
}

static cz_status give_up(const cz_workload *workload, cz_room room, bool fits_gpu,
                         cz_string *advice, cz_error *err)
{
    if (!fits_gpu)
        return cz_string_format(advice, err,
                                "no stage or offload makes it fit: shorten the rows with "
                                "--max_seq_length, free the GPU, or use --device cpu");
    return cz_string_format(
        advice, err,
        "%s: %s, train fewer tensors with --freeze, or use more machines. "
        "zero_plan shows what each takes",
        room.n_sharing ? "no stage makes it fit" : "the RAM is too small to offload",
        workload->on_gpu && room.n_sharing ? "offload less"
                                           : "shorten the rows with --max_seq_length");
}

/* The first set that offloads as far as this one does. */
static unsigned first_as_offloaded(unsigned set)
{
    for (remedy each = N_REMEDIES - 1; each >= OFFLOAD_STATE; each--) {
        if (has(set, each))
            return 1U << each;
    }
    return 0;
}

cz_status cz_advise(const cz_workload *workload, cz_room room, cz_string *advice, cz_error *err)
{
    finding same;
    finding smaller = {0};
    CZ_TRY(find_mildest(workload, room, N_SETS, &same, err));
    if (!workload->settings.has_8bit_state && workload->train.n_rows > 0) {
        cz_workload changed = *workload;
        changed.settings.has_8bit_state = true;
        const unsigned end = same.fits ? first_as_offloaded(same.set) : N_SETS;
        CZ_TRY(find_mildest(&changed, room, end, &smaller, err));
    }
    if (!same.fits && !smaller.fits)
        return give_up(workload, room, same.fits_gpu || smaller.fits_gpu, advice, err);

    CZ_TRY(cz_string_format(advice, err, "it would fit, "));
    if (smaller.fits)
        CZ_TRY(describe(&smaller, room, "--optim adamw_8bit (whose numbers differ a little)",
                        advice, err));
    if (smaller.fits && same.fits)
        CZ_TRY(cz_string_format(advice, err, ". With fp32 state it would be slower, and fit, "));
    return same.fits ? describe(&same, room, NULL, advice, err) : CZ_OK;
}
