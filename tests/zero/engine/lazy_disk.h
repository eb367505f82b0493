/* A disk in RAM that shows missing waits: a transfer happens only when it is waited for, and until
 * then its destination holds NaN. */
#ifndef CZ_TESTS_ZERO_ENGINE_LAZY_DISK_H
#define CZ_TESTS_ZERO_ENGINE_LAZY_DISK_H

#include "core/device/disk.h"

cz_status lazy_disk_open(const char *dir, const cz_disk **out, cz_error *err);

/* From now on, all copies and transfers fail with "the lazy disk is broken". */
void lazy_disk_break(const cz_disk *disk);

#endif
