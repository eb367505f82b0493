#include "core/comm/roll_call.h"

#include <stdio.h>

#define MAX_NAMED 8
#define NAME_NBYTES (CZ_HOST_NAME_NBYTES + 32)

typedef struct absentees {
    size_t count;
    char names[(MAX_NAMED + 1) * NAME_NBYTES];
} absentees;

bool cz_roll_call_reports_here(const cz_roll_call *roll)
{
    if (roll->state != CZ_ROLL_CALL_TAKEN)
        return true;
    size_t first = 0;
    while (first < roll->n_ranks && !roll->is_waiting[first])
        first++;
    return first == roll->rank;
}

static absentees list_absentees(const cz_roll_call *roll)
{
    absentees list = {0};
    char *end = list.names;
    for (size_t rank = 0; rank < roll->n_ranks; rank++) {
        if (!roll->is_waiting[rank] && list.count++ < MAX_NAMED)
            end += snprintf(end, NAME_NBYTES, "%srank %zu on %s", end == list.names ? "" : ", ",
                            rank, roll->hosts[rank].text);
    }
    if (list.count > MAX_NAMED)
        snprintf(end, NAME_NBYTES, " and %zu more", list.count - MAX_NAMED);
    return list;
}

void cz_roll_call_describe(const cz_roll_call *roll, double seconds, const char *setting,
                           cz_error *out)
{
    const absentees list = list_absentees(roll);
    const char *host = roll->hosts[roll->rank].text;
    cz_error cause;
    if (roll->state == CZ_ROLL_CALL_IMPOSSIBLE)
        cz_error_set(&cause, CZ_ERR_COMM,
                     "rank %zu on %s waited for the others, and its transport cannot ask which is "
                     "missing",
                     roll->rank, host);
    else if (roll->state == CZ_ROLL_CALL_STUCK)
        cz_error_set(&cause, CZ_ERR_COMM,
                     "rank %zu on %s waited for the others, and its roll call is stuck too, as it "
                     "is when rank 0 on %s has hung",
                     roll->rank, host, roll->hosts[0].text);
    else if (list.count == 0)
        cz_error_set(&cause, CZ_ERR_COMM,
                     "all %zu ranks are waiting, so either they are in different collectives or "
                     "the network has failed",
                     roll->n_ranks);
    else
        cz_error_set(&cause, CZ_ERR_COMM, "%s %s hung, or %s busy elsewhere", list.names,
                     list.count == 1 ? "has" : "have", list.count == 1 ? "is" : "are");
    cz_error_set(out, CZ_ERR_COMM,
                 "a collective timed out after %g s: %s; if a rank may take that long, raise %s",
                 seconds, cause.message, setting);
}
