/* A JSON Lines file in the output folder that gains a line for each logged step. */
#ifndef CZ_TRAIN_OUTPUT_METRICS_LOG_H
#define CZ_TRAIN_OUTPUT_METRICS_LOG_H

#include "core/files.h"

#define CZ_METRICS_LOG_PREVIOUS ".previous"
#define CZ_METRICS_LOG_KEEP_ALL UINT64_MAX

/* Start it zeroed. */
typedef struct cz_metrics_log {
    cz_file *file;
    char *path;
    char *previous_path; /* Where what the file held before is kept. */
    uint64_t kept_step;  /* Of the last old line that stayed, or 0. */
} cz_metrics_log;

/* Starts the file anew, with those of its old lines whose step is below `first_step`. The old
 * file is set aside, under a name that ends in ".previous". One that is still there is
 * taken as the old file. */
cz_status cz_metrics_log_open(cz_metrics_log *log, const char *dir, const char *name,
                              uint64_t first_step, cz_error *err);
cz_status cz_metrics_log_append(cz_metrics_log *log, const char *line, cz_error *err);
/* Waits until the lines are on the disk. */
cz_status cz_metrics_log_sync(const cz_metrics_log *log, cz_error *err);

/* The file stays, unless it is empty. */
cz_status cz_metrics_log_close(cz_metrics_log *log, cz_error *err);

/* A number as JSON: "null" unless it is finite. */
cz_label cz_metrics_log_number(double value);

#endif
