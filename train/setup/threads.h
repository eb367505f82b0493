/* How many threads each rank gets. */
#ifndef CZ_TRAIN_SETUP_THREADS_H
#define CZ_TRAIN_SETUP_THREADS_H

#include <czero/comm.h>

/* Collective. Ranks that may run on the same cores divide them, within a container's CPU quota.
 * OMP_NUM_THREADS, if it is set, has the last word. */
cz_status cz_share_cores(cz_comm *comm, cz_error *err);

#endif
