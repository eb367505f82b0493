/* A log that keeps what it hears, for tests to look at. */
#ifndef CZ_TESTS_TRAIN_DATA_RECORDED_LOG_H
#define CZ_TESTS_TRAIN_DATA_RECORDED_LOG_H

#include "train/log.h"

typedef struct recorded_log {
    cz_log log;
    const char *text; /* A line for each message, after "info: " or "warning: ". */
    double last_done;
    double last_total;
} recorded_log;

/* In scratch memory. */
recorded_log *recorded_log_new(void);

#endif
