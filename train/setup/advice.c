#include "train/setup/advice.h"

#include "train/setup/tuning.h"

/* Ways to need less. Each costs more speed than all before it, so that sets of them, as bits, are
 * in the order of their cost too. */
typedef enum remedy {
    OTHER_MERGING,
    AUTO_RATIO,
    ONE_EVAL_ROW,
    ONE_PASS,
    SHARD_GRADIENTS,
    SHARD_ALL,
    ONE_ROW,
    RECOMPUTE,
    OFFLOAD_STATE,
    OFFLOAD_WEIGHTS,
    REAL_DISK,
    STATE_ON_DISK,
    WEIGHTS_ON_DISK,
    N_REMEDIES,
} remedy;

#define N_SETS (1U << N_REMEDIES)

/* How far from the GPU a remedy takes things. */
typedef enum reach {
    NO_OFFLOAD = 0,
    STATE_TO_RAM,
    WEIGHTS_TO_RAM,
    STATE_TO_DISK,
    WEIGHTS_TO_DISK,
} reach;

static const struct {
    const char *text; /* NULL if it has values: see name_remedy(). */
    reach reach;
} remedies[N_REMEDIES] = {
    [AUTO_RATIO] = {.text = "\"ratio\": \"auto\" in offload_optimizer"},
    [ONE_EVAL_ROW] = {.text = "--per_device_eval_batch_size 1"},
    [SHARD_GRADIENTS] = {.text = "ZeRO stage 2"},
    [SHARD_ALL] = {.text = "ZeRO stage 3"},
    [RECOMPUTE] = {.text = "--gradient_checkpointing"},
    [OFFLOAD_STATE] = {"offload_optimizer, as in configs/offload.json, at \"ratio\": \"auto\"",
                       STATE_TO_RAM},
    [OFFLOAD_WEIGHTS] = {"offload_param in stage 3", WEIGHTS_TO_RAM},
    [REAL_DISK] = {"an nvme_path on a real disk", STATE_TO_DISK},
    [STATE_ON_DISK] = {"\"device\": \"nvme\" and an nvme_path in offload_optimizer", STATE_TO_DISK},
    [WEIGHTS_ON_DISK] = {"\"device\": \"nvme\" and an nvme_path in stage 3's offload_param",
                         WEIGHTS_TO_DISK},
};

/* Gives a step the same rows in other micro-batches. */
static void rebatch(cz_workload *workload, size_t n_rows)
{
    cz_settings *settings = &workload->settings;
    settings->accumulation_steps = settings->accumulation_steps * workload->train.n_rows / n_rows;
    workload->train.n_rows = n_rows;
    workload->resumed_n_merged = 0;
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
    const bool to_disk = chosen == STATE_ON_DISK || chosen == WEIGHTS_ON_DISK;
    const cz_offload_device device = to_disk ? CZ_OFFLOAD_NVME : CZ_OFFLOAD_CPU;
    cz_offload_device *key = of_weights ? &settings->offload_param : &settings->offload_optimizer;
    /* On a GPU the others add to OFFLOAD_STATE, for the sake of its ratio. */
    const bool is_possible =
        on_gpu ? chosen == OFFLOAD_STATE || settings->offload_optimizer : to_disk;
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
    case OTHER_MERGING:
        helps = workload->asked_n_merged > 0 || workload->resumed_n_merged > 0;
        workload->asked_n_merged = workload->resumed_n_merged = 0;
        return helps;
    case REAL_DISK:
        helps = workload->state_dir_is_ram || workload->weights_dir_is_ram;
        workload->state_dir_is_ram = workload->weights_dir_is_ram = false;
        return helps;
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

static reach reach_of(unsigned set)
{
    size_t most = NO_OFFLOAD;
    for (remedy each = 0; each < N_REMEDIES; each++)
        most = cz_max(most, has(set, each) ? remedies[each].reach : NO_OFFLOAD);
    return (reach)most;
}

/* Tunes the workload. Gives what the pipeline's largest stage needs of a GPU and a disk, and of RAM
 * for each rank that shares it. Unless those are all the ranks, their pipeline stages are not
 * known, and each counts as the largest. */
static cz_status weigh_stages(cz_workload *workload, cz_room room, cz_footprint *out, cz_error *err)
{
    const size_t n_cuts = workload->inputs->split.n_cuts;
    size_t total_host_nbytes = 0;
    *out = (cz_footprint){0};
    for (workload->pipeline_stage = 0;
         workload->pipeline_stage <= n_cuts && cz_fits_gpu(out, room.gpu_nbytes);
         workload->pipeline_stage++) {
        cz_footprint stage;
        CZ_TRY(cz_tune(workload, room.gpu_nbytes, &stage, err));
        out->gpu_nbytes = cz_max(out->gpu_nbytes, stage.gpu_nbytes);
        out->host_nbytes = cz_max(out->host_nbytes, cz_ram_nbytes(workload, &stage));
        out->disk_nbytes = cz_max(out->disk_nbytes, stage.disk_nbytes);
        total_host_nbytes += cz_ram_nbytes(workload, &stage);
    }
    if (room.n_sharing == (n_cuts + 1) * workload->n_ranks)
        out->host_nbytes = cz_divide_up(total_host_nbytes, n_cuts + 1);
    return CZ_OK;
}

typedef struct finding {
    bool fits;
    bool fits_gpu; /* Some set does, be the RAM too small or not. */
    unsigned set;
    cz_workload workload; /* With that set. */
    cz_footprint footprint;
} finding;

/* Finds the first set that fits. If `rival` fits, it must offload less than that. */
static cz_status find_mildest(const cz_workload *workload, cz_room room, const finding *rival,
                              finding *out, cz_error *err)
{
    *out = (finding){0};
    for (unsigned set = 0; set < N_SETS && !out->fits; set++) {
        if (rival && rival->fits && reach_of(set) >= reach_of(rival->set))
            continue;
        out->workload = *workload;
        if (!apply_all(&out->workload, set))
            continue;
        CZ_TRY(weigh_stages(&out->workload, room, &out->footprint, err));
        const bool fits_gpu = cz_fits_gpu(&out->footprint, room.gpu_nbytes);
        out->fits_gpu |= fits_gpu;
        out->fits = fits_gpu && out->footprint.host_nbytes <= room.host_nbytes;
        out->set = set;
    }
    return CZ_OK;
}

/* `changed` has taken the remedy. */
static cz_name name_remedy(const cz_workload *changed, remedy chosen)
{
    const cz_inputs *inputs = changed->inputs;
    if (remedies[chosen].text)
        return cz_name_of("%s", remedies[chosen].text);
    if (chosen == OTHER_MERGING)
        return cz_name_of("--merged_micro_batches %zu", cz_max(changed->tuning.n_merged, 1));
    const size_t n_examples = changed->train.n_rows / cz_task_rows_an_example(inputs->config.task);
    return cz_name_of("--per_device_train_batch_size %zu --gradient_accumulation_steps %zu",
                      n_examples * (inputs->options->split_batches ? changed->n_ranks : 1),
                      changed->settings.accumulation_steps);
}

/* `first` is a change that goes with the set's, or NULL. More than two are numbered. */
static cz_status list_changes(const finding *found, const char *first, cz_string *advice,
                              cz_error *err)
{
    cz_name changes[1 + N_REMEDIES];
    size_t count = 0;
    if (first)
        changes[count++] = cz_name_of("%s", first);
    for (remedy each = 0; each < N_REMEDIES; each++) {
        if (has(found->set, each))
            changes[count++] = name_remedy(&found->workload, each);
    }
    const bool is_long = count > 2;
    if (is_long)
        CZ_TRY(cz_string_format(advice, err, ", with %zu changes", count));
    for (size_t i = 0; i < count; i++) {
        const cz_name joint = is_long ? cz_name_of("%s (%zu)", i == 0 ? ":" : ";", i + 1)
                                      : cz_name_of(", %swith", i == 0 ? "" : "and ");
        CZ_TRY(cz_string_format(advice, err, "%s %s", joint.text, changes[i].text));
    }
    return CZ_OK;
}

static cz_status describe(const finding *found, cz_room room, const char *first, cz_string *advice,
                          cz_error *err)
{
    const cz_footprint *footprint = &found->footprint;
    const size_t nbytes =
        room.lacks_ram ? room.n_sharing * footprint->host_nbytes : footprint->gpu_nbytes;
    CZ_TRY(cz_string_format(advice, err, "in %s", cz_bytes_text((double)nbytes).text));
    if (footprint->disk_nbytes > 0)
        CZ_TRY(cz_string_format(advice, err, " and %s a rank on the disk",
                                cz_bytes_text((double)footprint->disk_nbytes).text));
    return list_changes(found, first, advice, err);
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
        room.lacks_ram ? "no stage makes it fit" : "the RAM is too small to offload",
        workload->on_gpu && room.lacks_ram ? "offload less"
                                           : "shorten the rows with --max_seq_length");
}

/* A flag that contradicts the config is an error. */
static const char *way_to_8bit_state(const cz_workload *workload)
{
    if (!workload->names_state_format)
        return "--optim adamw_8bit";
    return workload->inputs->options->optim
               ? "--optim adamw_8bit and \"optimizer_state\": \"8bit\" in the config"
               : "\"optimizer_state\": \"8bit\" in the config";
}

static bool takes_disk(const finding *found)
{
    return found->fits && reach_of(found->set) >= STATE_TO_DISK;
}

/* One of the two fits. `smaller` has 8-bit state. */
static cz_status recommend(const finding *smaller, const finding *same, cz_room room,
                           cz_string *advice, cz_error *err)
{
    CZ_TRY(cz_string_format(advice, err, "it would fit, "));
    if (smaller->fits) {
        const cz_name state =
            cz_name_of("%s (whose numbers differ a little)", way_to_8bit_state(&smaller->workload));
        CZ_TRY(describe(smaller, room, state.text, advice, err));
    }
    if (smaller->fits && same->fits)
        CZ_TRY(cz_string_format(advice, err, ". With fp32 state it would be slower, and fit, "));
    if (same->fits)
        CZ_TRY(describe(same, room, NULL, advice, err));
    if (room.lacks_ram || !(takes_disk(smaller) || takes_disk(same)))
        return CZ_OK;
    return cz_string_format(advice, err, ". It takes the disk since only %s of RAM are free",
                            cz_bytes_text((double)room.n_sharing * (double)room.host_nbytes).text);
}

cz_status cz_advise(const cz_workload *workload, cz_room room, cz_string *advice, cz_error *err)
{
    finding same;
    finding smaller = {0};
    CZ_TRY(find_mildest(workload, room, NULL, &same, err));
    if (!workload->settings.has_8bit_state && workload->train.n_rows > 0) {
        cz_workload changed = *workload;
        changed.settings.has_8bit_state = true;
        CZ_TRY(find_mildest(&changed, room, &same, &smaller, err));
    }
    if (same.fits || smaller.fits)
        CZ_TRY(recommend(&smaller, &same, room, advice, err));
    else
        CZ_TRY(give_up(workload, room, same.fits_gpu || smaller.fits_gpu, advice, err));
    if (!workload->gpu_has_bf16 || workload->settings.weight_dtype != CZ_FP32)
        return CZ_OK;
    return cz_string_format(advice, err,
                            ". The run is in fp32: --bf16 would halve its weights and activations");
}
