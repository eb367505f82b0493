/* The ranks of the job. MPI is loaded only under a launcher, so one rank needs none. */
#ifndef CZ_TOOLS_ZERO_TRAIN_WORLD_H
#define CZ_TOOLS_ZERO_TRAIN_WORLD_H

#include <czero/comm.h>

#define CZ_HOW_TO_GET_MPI                                                                          \
    "install Open MPI 4 or 5 (`apt install openmpi-bin`, or `conda install -c conda-forge "        \
    "openmpi`)"

/* As cz_comm_create_world(). */
cz_status cz_join_world(cz_comm **out, cz_error *err);

#endif
