/* Whether a run fits in the memory and on the disks that are free. */
#ifndef CZ_TRAIN_SETUP_FIT_H
#define CZ_TRAIN_SETUP_FIT_H

#include "train/setup/tuning.h"

/* Collective. Fails with CZ_ERR_MEMORY unless the run fits in RAM, all ranks of a machine together,
 * and in `gpu_nbytes` if it uses a GPU. The error names the fastest settings that fit both.
 * Files in an nvme_path on tmpfs or ramfs count as RAM. */
cz_status cz_check_fit(const cz_workload *workload, cz_comm *comm, size_t gpu_nbytes,
                       cz_error *err);

/* Collective. Fails with CZ_ERR_IO unless each nvme_path has room for the ranks of its machine. */
cz_status cz_check_disk_fit(const cz_fs *fs, const cz_workload *workload, cz_comm *comm,
                            cz_error *err);

/* Collective. Whether the RAM of every machine would hold the run with its snapshots too. */
cz_status cz_snapshots_fit(cz_workload workload, cz_comm *comm, bool *fits, cz_error *err);

#endif
