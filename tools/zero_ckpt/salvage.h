/* Checking the files of a checkpoint or a sharded model that cannot be opened as a whole. */
#ifndef CZ_TOOLS_ZERO_CKPT_SALVAGE_H
#define CZ_TOOLS_ZERO_CKPT_SALVAGE_H

#include "ckpt/table/audit.h"

/* Audits each shard, or each of DeepSpeed's files, on its own. `cause` says why they could not be
 * opened together. If faults are found and `cause` is none of them, it is added to them. */
cz_status cz_salvage(const char *path, const char *tag, const char *cause, cz_audit *audit,
                     cz_error *err);

#endif
