#include "tools/zero_plan/report.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "core/dtype.h"
#include "core/text.h"
#include "zero/config/keys.h"

static const char *const purposes[CZ_N_PURPOSES] = {
    [CZ_FOR_WEIGHTS] = "weights",
    [CZ_FOR_GRADIENTS] = "gradients",
    [CZ_FOR_STATE] = "state",
    [CZ_FOR_BUFFERS] = "buffers",
    [CZ_FOR_ACTIVATIONS] = "activations",
    [CZ_FOR_SNAPSHOT] = "snapshot",
    [CZ_FOR_PROCESS] = "process",
};

static const char *const traffic_kinds[CZ_N_TRAFFIC_KINDS] = {
    [CZ_ALL_GATHERS] = "all_gathers",
    [CZ_REDUCE_SCATTERS] = "reduce_scatters",
    [CZ_BETWEEN_STAGES] = "between_stages",
};

static const char *plural(size_t count)
{
    return count == 1 ? "" : "s";
}

static cz_label size_text(size_t nbytes)
{
    return nbytes > 0 ? cz_bytes_text((double)nbytes) : (cz_label){"-"};
}

static size_t n_stages(const cz_forecast *forecast)
{
    return forecast->split.n_cuts + 1;
}

static double idle_share(const cz_forecast *forecast)
{
    return cz_split_idle_share(&forecast->split, forecast->workload.settings.accumulation_steps);
}

static size_t spill_nbytes(const cz_forecast *forecast)
{
    size_t most = 0;
    for (size_t stage = 0; stage < n_stages(forecast); stage++)
        most = cz_max(most, forecast->layouts[0].footprints[stage].spill_nbytes);
    return most;
}

/* That of the pipeline stage which needs the most there. */
static const cz_footprint *largest(const cz_forecast *forecast, const cz_forecast_layout *layout,
                                   bool of_gpu)
{
    const cz_footprint *most = layout->footprints;
    for (const cz_footprint *f = most; f < layout->footprints + n_stages(forecast); f++) {
        if (of_gpu ? f->gpu_nbytes > most->gpu_nbytes : f->host_nbytes > most->host_nbytes)
            most = f;
    }
    return most;
}

/* That of the pipeline stage which sends the most. */
static const cz_traffic *most_traffic(const cz_forecast *forecast, const cz_forecast_layout *layout)
{
    const cz_traffic *most = &layout->footprints[0].traffic;
    for (size_t stage = 1; stage < n_stages(forecast); stage++) {
        const cz_traffic *traffic = &layout->footprints[stage].traffic;
        if (cz_traffic_total(traffic).sent_nbytes > cz_traffic_total(most).sent_nbytes)
            most = traffic;
    }
    return most;
}

static size_t disk_nbytes(const cz_forecast *forecast, const cz_forecast_layout *layout)
{
    size_t most = 0;
    for (size_t stage = 0; stage < n_stages(forecast); stage++)
        most = cz_max(most, layout->footprints[stage].disk_nbytes);
    return most;
}

static size_t retained_nbytes(const cz_forecast *forecast, const cz_forecast_layout *layout)
{
    size_t most = 0;
    for (size_t stage = 0; stage < n_stages(forecast); stage++)
        most = cz_max(most, layout->footprints[stage].retained_nbytes);
    return most;
}

static double offloaded_share(const cz_forecast *forecast, const cz_forecast_layout *layout)
{
    double most = 0;
    for (size_t stage = 0; stage < n_stages(forecast); stage++)
        most = fmax(most, layout->footprints[stage].offloaded_share);
    return most;
}

static bool offloads(const cz_forecast_layout *layout)
{
    return layout->offload_optimizer || layout->offload_param;
}

static void print_batch(const char *heading, cz_batch_size batch)
{
    printf("%-12s %zu row%s of %zu tokens a rank", heading, batch.n_rows, plural(batch.n_rows),
           batch.row_length);
}

static void print_run(const cz_forecast *forecast)
{
    const cz_workload *workload = &forecast->workload;
    const cz_footprint *footprint = &forecast->layouts[0].footprints[0];
    const size_t n_passes = workload->settings.accumulation_steps;
    printf("model:       %s parameters in %s, of which %s%s train\n",
           cz_count_text(forecast->numel).text, cz_dtype_name(workload->settings.weight_dtype),
           forecast->changes_frozen_set ? "at most " : "",
           cz_count_text(footprint->trainable_numel).text);
    printf("task:        %s", cz_task_names[forecast->task]);
    if (cz_task_predicts_label(forecast->task))
        printf(", with %zu labels", forecast->n_labels);
    printf("\n");
    printf("ranks:       %s, on %s\n", cz_count_text(n_stages(forecast) * workload->n_ranks).text,
           workload->on_gpu ? "a GPU each" : "the CPU");
    if (n_stages(forecast) > 1)
        printf("pipeline:    %zu stages of %zu rank%s, idle about %.0f%% of the time\n",
               n_stages(forecast), workload->n_ranks, plural(workload->n_ranks),
               100 * idle_share(forecast));
    if (workload->train.n_rows > 0) {
        print_batch("training:", workload->train);
        printf(", %zu time%s a step%s\n", n_passes, plural(n_passes),
               workload->checkpointing ? ", with recomputation" : "");
    }
    if (workload->eval.n_rows > 0) {
        print_batch("evaluation:", workload->eval);
        printf("\n");
    }
    if (footprint->checkpoint_nbytes > 0)
        printf("checkpoint:  %s\n", size_text(footprint->checkpoint_nbytes).text);
    if (spill_nbytes(forecast) > 0)
        printf("spilled:     %s a rank on disk, for the frozen tensors' fp32 values\n",
               size_text(spill_nbytes(forecast)).text);
}

static const char *offload_name(const cz_forecast_layout *layout)
{
    if (layout->offload_param)
        return layout->offload_optimizer ? "both" : "param";
    return layout->offload_optimizer ? "optimizer" : "none";
}

/* Such as "optimizer, nvme, 8-bit". */
static cz_name layout_name(const cz_forecast *forecast, const cz_forecast_layout *layout)
{
    const double share = offloaded_share(forecast, layout);
    const bool has_ratio = forecast->workload.on_gpu && layout->offload_optimizer &&
                           (layout->has_auto_ratio || (share > 0 && share < 1));
    const cz_name ratio =
        cz_name_of(", %s%.0f%%", layout->has_auto_ratio ? "auto " : "", 100 * share);
    const bool has_disk =
        layout->offload_optimizer == CZ_OFFLOAD_NVME || layout->offload_param == CZ_OFFLOAD_NVME;
    return cz_name_of("%s%s%s%s", offload_name(layout), has_disk ? ", nvme" : "",
                      has_ratio ? ratio.text : "", layout->has_8bit_state ? ", 8-bit" : "");
}

/* One table of the layouts, or of the pipeline's stages. The first kind of place shows what is
 * sent. */
typedef struct table {
    const cz_forecast *forecast;
    bool of_gpu;
    size_t gpu_nbytes; /* 0: it does not say what fits. */
} table;

static bool shows_part(const table *t, cz_purpose purpose)
{
    const cz_workload *workload = &t->forecast->workload;
    if (purpose == CZ_FOR_ACTIVATIONS)
        return t->of_gpu == workload->on_gpu;
    return purpose != CZ_FOR_SNAPSHOT || (!t->of_gpu && workload->snapshots);
}

static int width_of(cz_purpose purpose)
{
    return purpose == CZ_FOR_ACTIVATIONS ? 12 : 11;
}

static bool is_alone(const cz_forecast *forecast)
{
    return n_stages(forecast) * forecast->workload.n_ranks == 1;
}

static bool shows_sent(const table *t)
{
    return t->of_gpu == t->forecast->workload.on_gpu && !is_alone(t->forecast);
}

/* For one rank the stages are all alike, so it gets the chosen one where the offload allows. */
static bool repeats_stage(const cz_forecast *forecast, const cz_forecast_layout *layout)
{
    const int chosen = forecast->workload.settings.stage;
    if (!is_alone(forecast) || layout->offload_param)
        return false;
    return layout->stage != (layout->offload_optimizer && chosen == 0 ? 2 : chosen);
}

static bool shows_layout(const table *t, const cz_forecast_layout *layout)
{
    const cz_forecast *forecast = t->forecast;
    if (layout->chosen)
        return true;
    if (repeats_stage(forecast, layout))
        return false;
    /* Offload to RAM means nothing without a GPU. */
    if (!forecast->workload.on_gpu)
        return !offloads(layout) || disk_nbytes(forecast, layout) > 0;
    /* Without offload the RAM holds only a snapshot. */
    return t->of_gpu || offloads(layout) || forecast->workload.snapshots;
}

static void print_heading(const table *t, const char *subject, const char *first_columns)
{
    printf("\nA rank's peak %s%s\n  %s%11s", t->of_gpu ? "on its GPU" : "in RAM", subject,
           first_columns, "total");
    for (cz_purpose purpose = 0; purpose < CZ_FOR_PROCESS; purpose++) {
        if (shows_part(t, purpose))
            printf("%*s", width_of(purpose),
                   purpose == CZ_FOR_SNAPSHOT ? "+snapshot" : purposes[purpose]);
    }
    printf("%s%s%s\n", t->of_gpu ? "" : "    on disk",
           shows_sent(t) ? "  sent/step   calls exchanges" : "", t->gpu_nbytes > 0 ? " fits" : "");
}

static void print_figures(const table *t, const cz_footprint *footprint, size_t on_disk_nbytes,
                          const cz_traffic *traffic)
{
    const size_t *parts = t->of_gpu ? footprint->parts.gpu : footprint->parts.host;
    printf("%11s", size_text(cz_holdings_total(parts) - parts[CZ_FOR_SNAPSHOT]).text);
    for (cz_purpose purpose = 0; purpose < CZ_FOR_PROCESS; purpose++) {
        if (shows_part(t, purpose))
            printf("%*s", width_of(purpose), size_text(parts[purpose]).text);
    }
    if (!t->of_gpu)
        printf("%11s", size_text(on_disk_nbytes).text);
    const cz_calls total = cz_traffic_total(traffic);
    if (shows_sent(t))
        printf("%11s%8zu%10zu", size_text(total.sent_nbytes).text, total.n_calls,
               traffic->n_exchanges);
    if (t->gpu_nbytes > 0)
        printf("%5s", cz_fits_gpu(footprint, t->gpu_nbytes) ? "yes" : "no");
    printf("\n");
}

static void print_stages(const table *t, const cz_forecast_layout *layout)
{
    const cz_forecast *forecast = t->forecast;
    print_heading(t, ", by pipeline stage, for *", "units                    work");
    for (size_t stage = 0; stage < n_stages(forecast); stage++) {
        printf("  %-24s%4.0f%%", forecast->stage_texts[stage].text,
               100 * forecast->split.work[stage]);
        const cz_footprint *footprint = &layout->footprints[stage];
        print_figures(t, footprint, footprint->disk_nbytes, &footprint->traffic);
    }
}

static void print_table(const cz_forecast *forecast, bool of_gpu, size_t gpu_nbytes)
{
    const table t = {forecast, of_gpu, gpu_nbytes};
    const bool is_pipeline = n_stages(forecast) > 1;
    size_t width = 0;
    for (size_t i = 0; i < forecast->n_layouts; i++)
        width = cz_max(width, strlen(layout_name(forecast, &forecast->layouts[i]).text));
    print_heading(&t, is_pipeline ? ", on the largest pipeline stage" : "",
                  cz_name_of("stage %-*s", (int)width, "offload").text);
    for (size_t i = 0; i < forecast->n_layouts; i++) {
        const cz_forecast_layout *layout = &forecast->layouts[i];
        if (!shows_layout(&t, layout))
            continue;
        printf("%c %-5d %-*s", layout->chosen ? '*' : ' ', layout->stage, (int)width,
               layout_name(forecast, layout).text);
        print_figures(&t, largest(forecast, layout, of_gpu), disk_nbytes(forecast, layout),
                      most_traffic(forecast, layout));
    }
    for (size_t i = 0; is_pipeline && i < forecast->n_layouts; i++) {
        if (forecast->layouts[i].chosen)
            print_stages(&t, &forecast->layouts[i]);
    }
}

/* What the rows' names and the activations of offload stand for. */
static void print_tuning(const cz_forecast *forecast, size_t gpu_nbytes)
{
    const cz_workload *workload = &forecast->workload;
    const bool could_merge = gpu_nbytes == 0 && workload->on_gpu && n_stages(forecast) == 1 &&
                             workload->train.n_rows > 0 && workload->asked_n_merged == 0 &&
                             workload->settings.accumulation_steps > 1;
    bool merges = false;
    bool has_auto_ratio = false;
    for (size_t i = 0; i < forecast->n_layouts; i++) {
        merges |= forecast->layouts[i].n_merged > 1;
        has_auto_ratio |= workload->on_gpu && forecast->layouts[i].has_auto_ratio;
    }
    if (forecast->n_layouts > forecast->n_plain)
        printf("8-bit is --optim adamw_8bit, and nvme is the offload's \"device\".\n");
    if (has_auto_ratio && gpu_nbytes > 0)
        printf("auto is offload_optimizer's \"ratio\", with the share of the state that leaves the "
               "GPU.\n");
    else if (has_auto_ratio)
        printf("Without --gpu_memory, \"ratio\": \"auto\" is taken to keep no state on the GPU.\n");
    if (merges && workload->asked_n_merged > 0)
        printf("The activations are those of the micro-batches that run together.\n");
    else if (merges)
        printf("With offload, the activations are those of the micro-batches that run together.\n");
    else if (could_merge)
        printf("With offload, a run takes micro-batches together where the GPU has room. "
               "--gpu_memory shows that.\n");
}

static void print_retention(const cz_forecast *forecast, size_t gpu_nbytes)
{
    size_t most = 0;
    for (size_t i = 0; i < forecast->n_layouts; i++)
        most = cz_max(most, retained_nbytes(forecast, &forecast->layouts[i]));
    if (most > 0)
        printf("Stage 3's buffers include up to %s of weights that stay gathered until the step.\n",
               size_text(most).text);
    else if (forecast->workload.on_gpu && gpu_nbytes == 0 && !is_alone(forecast))
        printf("Stage 3 keeps weights gathered where the GPU has room. --gpu_memory shows that.\n");
}

void cz_forecast_print(const cz_forecast *forecast, size_t gpu_nbytes)
{
    print_run(forecast);
    if (forecast->workload.on_gpu)
        print_table(forecast, true, gpu_nbytes);
    print_table(forecast, false, 0);
    printf("\n* is what the config and the flags choose. Totals in RAM include %s for the "
           "process.\n",
           size_text(forecast->layouts[0].footprints[0].parts.host[CZ_FOR_PROCESS]).text);
    if (!is_alone(forecast))
        printf("calls are a step's %s, and exchanges the times that the ranks stop to agree.\n",
               forecast->workload.on_gpu ? "calls of NCCL" : "transfers");
    print_tuning(forecast, gpu_nbytes);
    print_retention(forecast, gpu_nbytes);
    if (forecast->workload.snapshots)
        printf("The snapshot comes on top of the total. Where RAM has no room for it, a run saves "
               "directly.\n");
    if (gpu_nbytes > 0)
        printf("What fits leaves %s of the %s in reserve for CUDA.\n",
               size_text(CZ_GPU_RESERVE_NBYTES).text, size_text(gpu_nbytes).text);
}

static const char *boolean(bool value)
{
    return value ? "true" : "false";
}

static void print_place_json(const char *indent, const char *place, const size_t *parts)
{
    printf("%s\"%s_bytes\": %zu,\n%s\"%s\": {", indent, place, cz_holdings_total(parts), indent,
           place);
    for (cz_purpose purpose = 0; purpose < CZ_N_PURPOSES; purpose++)
        printf("%s\"%s\": %zu", purpose > 0 ? ", " : "", purposes[purpose], parts[purpose]);
    printf("},\n");
}

/* The last keys of an object. */
static void print_traffic_json(const char *indent, const cz_traffic *traffic)
{
    for (cz_traffic_kind kind = 0; kind < CZ_N_TRAFFIC_KINDS; kind++)
        printf("%s\"%s\": {\"calls\": %zu, \"sent_bytes\": %zu},\n", indent, traffic_kinds[kind],
               traffic->kinds[kind].n_calls, traffic->kinds[kind].sent_nbytes);
    const cz_calls total = cz_traffic_total(traffic);
    printf("%s\"host_exchanges\": %zu,\n", indent, traffic->n_exchanges);
    printf("%s\"calls\": %zu,\n", indent, total.n_calls);
    printf("%s\"sent_bytes\": %zu\n", indent, total.sent_nbytes);
}

static void print_stages_json(const cz_forecast *forecast, const cz_forecast_layout *layout)
{
    static const char indent[] = "          ";
    printf("      \"pipeline\": [\n");
    for (size_t stage = 0; stage < n_stages(forecast); stage++) {
        const cz_footprint *footprint = &layout->footprints[stage];
        printf("        {\n%s\"units\": \"%s\",\n", indent, forecast->stage_texts[stage].text);
        printf("%s\"work\": %.4f,\n", indent, forecast->split.work[stage]);
        print_place_json(indent, "device", footprint->parts.gpu);
        print_place_json(indent, "host", footprint->parts.host);
        printf("%s\"disk_bytes\": %zu,\n", indent, footprint->disk_nbytes);
        print_traffic_json(indent, &footprint->traffic);
        printf("        }%s\n", stage + 1 < n_stages(forecast) ? "," : "");
    }
    printf("      ],\n");
}

static void print_layout_json(const cz_forecast *forecast, const cz_forecast_layout *layout,
                              size_t gpu_nbytes)
{
    const cz_footprint *on_device = largest(forecast, layout, true);
    printf("    {\n      \"stage\": %d,\n", layout->stage);
    printf("      \"offload_optimizer\": %s,\n", boolean(layout->offload_optimizer));
    printf("      \"offload_param\": %s,\n", boolean(layout->offload_param));
    printf("      \"optimizer_device\": \"%s\",\n",
           cz_choice_name(CZ_KEY_OFFLOAD_OPTIMIZER, (int)layout->offload_optimizer));
    printf("      \"param_device\": \"%s\",\n",
           cz_choice_name(CZ_KEY_OFFLOAD_PARAM, (int)layout->offload_param));
    printf("      \"optimizer_state\": \"%s\",\n",
           cz_choice_name(CZ_KEY_8BIT_STATE, layout->has_8bit_state));
    printf("      \"auto_ratio\": %s,\n", boolean(layout->has_auto_ratio));
    printf("      \"offloaded_share\": %.4f,\n", offloaded_share(forecast, layout));
    printf("      \"merged_micro_batches\": %zu,\n", layout->n_merged);
    printf("      \"retained_bytes\": %zu,\n", retained_nbytes(forecast, layout));
    printf("      \"chosen\": %s,\n", boolean(layout->chosen));
    if (gpu_nbytes > 0)
        printf("      \"fits\": %s,\n", boolean(cz_fits_gpu(on_device, gpu_nbytes)));
    print_place_json("      ", "device", on_device->parts.gpu);
    print_place_json("      ", "host", largest(forecast, layout, false)->parts.host);
    printf("      \"disk_bytes\": %zu,\n", disk_nbytes(forecast, layout));
    if (n_stages(forecast) > 1)
        print_stages_json(forecast, layout);
    print_traffic_json("      ", most_traffic(forecast, layout));
    printf("    }");
}

static void print_layouts_json(const cz_forecast *forecast, const char *key, size_t begin,
                               size_t end, size_t gpu_nbytes)
{
    printf("  \"%s\": [\n", key);
    for (size_t i = begin; i < end; i++) {
        print_layout_json(forecast, &forecast->layouts[i], gpu_nbytes);
        printf("%s\n", i + 1 < end ? "," : "");
    }
    printf("  ]");
}

void cz_forecast_print_json(const cz_forecast *forecast, size_t gpu_nbytes)
{
    const cz_workload *workload = &forecast->workload;
    const cz_footprint *footprint = &forecast->layouts[0].footprints[0];
    printf("{\n  \"parameters\": %zu,\n", forecast->numel);
    printf("  \"trainable_parameters\": %zu,\n", footprint->trainable_numel);
    printf("  \"task\": \"%s\",\n", cz_task_names[forecast->task]);
    printf("  \"dtype\": \"%s\",\n", cz_dtype_name(workload->settings.weight_dtype));
    printf("  \"device\": \"%s\",\n", workload->on_gpu ? "cuda" : "cpu");
    printf("  \"ranks\": %zu,\n", n_stages(forecast) * workload->n_ranks);
    printf("  \"pipeline_stages\": %zu,\n", n_stages(forecast));
    printf("  \"idle_share\": %.4f,\n", idle_share(forecast));
    printf("  \"checkpoint_bytes\": %zu,\n", footprint->checkpoint_nbytes);
    printf("  \"spilled_bytes\": %zu,\n", spill_nbytes(forecast));
    print_layouts_json(forecast, "layouts", 0, forecast->n_plain, gpu_nbytes);
    printf(",\n");
    print_layouts_json(forecast, "alternatives", forecast->n_plain, forecast->n_layouts,
                       gpu_nbytes);
    printf("\n}\n");
}
