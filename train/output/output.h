/* The output folder: who may write to it, its logs, and the model that ends up in it. Only rank 0
 * calls these. */
#ifndef CZ_TRAIN_OUTPUT_OUTPUT_H
#define CZ_TRAIN_OUTPUT_OUTPUT_H

#include <czero/engine.h>

#include "train/output/metrics_log.h"
#include "train/output/picture.h"
#include "train/setup/inputs.h"
#include "zero/config/settings.h"

#define CZ_RESOLVED_CONFIG_NAME "resolved_config.json"
#define CZ_METRICS_NAME "metrics.jsonl"
#define CZ_EVAL_METRICS_NAME "eval_metrics.jsonl"
#define CZ_PICTURE_NAME "training.svg"
#define CZ_EVAL_RESULTS_NAME "eval_results.json"
#define CZ_PREDICTIONS_NAME "predictions.jsonl"
#define CZ_PREDICT_RESULTS_NAME "predict_results.json"

/* Start it zeroed, but for `dir`, which must be locked. */
typedef struct cz_output {
    const char *dir;
    const cz_settings *settings; /* Borrowed. */
    bool continues;              /* The folder holds the run that is being resumed. */
    bool overwrites;             /* It holds another. */
    bool has_overwritten;        /* It still holds what is left of one. */
    bool has_old_template;       /* It has a chat template that this run wrote, and now lacks. */
    bool is_claimed;             /* This run has committed something to it. */
    cz_metrics_log metrics;
    cz_metrics_log eval_metrics;
    cz_file *board;      /* TensorBoard's events, or NULL. */
    cz_history *history; /* The logs, as far as they have been drawn. */
} cz_output;

/* If the folder's last run was killed between its first commit and its claim, does that for it. */
cz_status cz_output_recover(const cz_output *output, cz_error *err);

/* Refuses a folder that holds another run, unless the options allow that. Changes nothing. */
cz_status cz_output_check(cz_output *output, const cz_train_options *options,
                          const cz_ckpt *resumed, cz_error *err);

/* Opens the logs of a run that has done `n_steps`. If it `is_finished`, it will repeat its last
 * evaluation, whose line goes. */
cz_status cz_output_open(cz_output *output, const cz_train_options *options,
                         const cz_settings *settings, uint64_t n_steps, bool is_finished,
                         cz_error *err);
/* Call it before each save, so that no tag is on the disk without its lines. */
cz_status cz_output_sync(const cz_output *output, cz_error *err);
cz_status cz_output_close(cz_output *output, cz_error *err);

/* Call it after each commit of a tag, or with a NULL `tag`, of the model. The first call writes the
 * resolved config. A run that is overwritten is removed only with the model, since until then this
 * one may fail. */
cz_status cz_output_claim(cz_output *output, const char *tag, cz_error *err);

/* These append a line of JSON to the steps' log or the evaluations'. */
cz_status cz_output_metrics(cz_output *output, const char *line, cz_error *err);
cz_status cz_output_evaluation(cz_output *output, const char *line, cz_error *err);

/* Replaces the picture with one of all that the logs hold. Does nothing before the claim, or once
 * the logs are closed. */
cz_status cz_output_picture(cz_output *output, const cz_picture_caption *caption, cz_error *err);

/* When a model had its weights. */
typedef struct cz_moment {
    bool is_known;
    size_t step;
    double epoch;
} cz_moment;

/* What the result of that name in any folder says of its model, if czero wrote it. */
cz_moment cz_output_read_result(const char *dir, const char *name);
/* Removes the results and predictions of the folder's earlier model, unless of `kept_step`. */
cz_status cz_output_drop_results(const cz_output *output, uint64_t kept_step, cz_error *err);
/* Replaces the file of that name. */
cz_status cz_output_result(const cz_output *output, const char *name, const char *line,
                           cz_error *err);

/* final_model.c. Lists every file that a run may write as part of its model or adapter. */
cz_status cz_output_model_names(cz_names *out, cz_error *err);
/* final_model.c. Writes what from_pretrained() needs: the model, or under LoRA the adapter. The
 * other ranks serve it from cz_engine_end_pass(). The folder's results go, unless they are of
 * `kept_step`. */
cz_status cz_output_model(cz_output *output, const cz_inputs *inputs, cz_engine *engine,
                          cz_dtype dtype, uint64_t kept_step, cz_error *err);

#endif
