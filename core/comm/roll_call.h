/* Who has answered a roll call, and the message that names those who have not. */
#ifndef CZ_CORE_COMM_ROLL_CALL_H
#define CZ_CORE_COMM_ROLL_CALL_H

#include "core/system.h"

typedef enum cz_roll_call_state {
    CZ_ROLL_CALL_IMPOSSIBLE, /* The transport carries no notes. */
    CZ_ROLL_CALL_STUCK,      /* Its calls for notes have failed, or have not returned. */
    CZ_ROLL_CALL_TAKEN,
} cz_roll_call_state;

typedef struct cz_roll_call {
    size_t rank;
    size_t n_ranks;
    cz_roll_call_state state;
    cz_host_name *hosts; /* [n_ranks] */
    bool *is_waiting;    /* [n_ranks] Those that have said so. */
} cz_roll_call;

/* Whether this is the one rank that should report the result. */
bool cz_roll_call_reports_here(const cz_roll_call *roll);

/* `setting` is what the user calls the timeout. */
void cz_roll_call_describe(const cz_roll_call *roll, double seconds, const char *setting,
                           cz_error *out);

#endif
