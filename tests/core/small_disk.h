/* A disk that is really small, for tests of a full one. */
#ifndef CZ_TESTS_CORE_SMALL_DISK_H
#define CZ_TESTS_CORE_SMALL_DISK_H

#include <sched.h>
#include <stdbool.h>
#include <sys/mount.h>

/* Mounts 4 MiB that only this process and its later children see. False if it may not mount. */
static inline bool mount_small_disk(const char *dir)
{
    return unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
           mount("tmpfs", dir, "tmpfs", 0, "size=4m") == 0;
}

#endif
