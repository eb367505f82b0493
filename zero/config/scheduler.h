/* The scheduler block: which type takes which key, and converting to and from a cz_schedule. */
#ifndef CZ_ZERO_CONFIG_SCHEDULER_H
#define CZ_ZERO_CONFIG_SCHEDULER_H

#include "optim/schedule.h"
#include "zero/config/config.h"

cz_schedule_type cz_config_schedule_type(const cz_config *config);

/* Whether a type of schedule takes the key of scheduler.params. */
bool cz_schedule_takes(cz_schedule_type type, cz_key_id id);

bool cz_schedule_needs_total(cz_schedule_type type);

/* Adds the contradictions that filling more keys cannot mend. */
void cz_scheduler_check(const cz_config *config, cz_notes *faults);

/* Adds a fault for each key that the schedule needs and the config lacks. */
cz_schedule cz_scheduler_resolve(const cz_config *config, cz_notes *faults);

/* The value of a key of scheduler.params that resolves to the schedule. It may be absent. */
cz_key_value cz_scheduler_value(const cz_schedule *schedule, cz_key_id id);

#endif
