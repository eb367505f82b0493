/* Finding NVIDIA's libraries, which the module does not link, and which pip may have installed. */
#ifndef CZ_CORE_DEVICE_CUDA_LIBRARIES_H
#define CZ_CORE_DEVICE_CUDA_LIBRARIES_H

/* Returns what dlopen() does, and leaves the cause of a failure to dlerror(). It takes the library
 * that the process has already, or else the first in the folders of CZ_CUDA_LIBRARY_PATH, or else
 * the one that the dynamic loader finds. */
void *cz_cuda_open_library(const char *name);

#endif
