#include "tests/train/data/recorded_log.h"

#include "tests/support/support.h"

static void record_message(void *context, cz_log_level level, const char *text)
{
    recorded_log *record = context;
    record->text = scratch_format("%s%s: %s\n", record->text,
                                  level == CZ_LOG_WARNING ? "warning" : "info", text);
}

static void record_progress(void *context, const cz_progress *progress)
{
    recorded_log *record = context;
    record->last_done = progress->done;
    record->last_total = progress->total;
}

recorded_log *recorded_log_new(void)
{
    recorded_log *record = scratch_alloc(1, sizeof *record);
    *record = (recorded_log){.log = {record, record_message, record_progress}, .text = ""};
    return record;
}
