/* NVIDIA GPUs, through a module that is loaded at run time: one build of czero starts on machines
 * with and without them. CZ_CUDA_MODULE names another module than the installed one. */
#ifndef CZERO_GPU_H
#define CZERO_GPU_H

#include <czero/comm.h>

typedef struct cz_gpu cz_gpu;

#define CZ_ANY_GPU (-1)

/* Collective. Gives each rank the GPU with CUDA's number `index`. CZ_ANY_GPU is the one of its
 * place among the ranks of its machine, or the only one that it sees. `comm` may be NULL for one
 * rank, and must outlive the GPU.
 *
 * CZ_ERR_NOT_FOUND, with what is missing, if some rank has no usable GPU, and CZ_ERR_UNSUPPORTED if
 * it has one but lacks the module, NCCL or a new enough driver. Two ranks that would share one give
 * CZ_ERR_CONFIG, unless their NCCL_HOSTID differ. It becomes the calling thread's current device,
 * and may be used from any thread that has it as that. */
CZ_API cz_status cz_gpu_open(cz_comm *comm, int index, cz_gpu **out, cz_error *err);
CZ_API void cz_gpu_close(cz_gpu *gpu);

CZ_API const char *cz_gpu_name(const cz_gpu *gpu); /* "NVIDIA H100 PCIe" */

/* The cudaStream_t on which to use an engine's weights and to write its gradients. The engine
 * orders its own work against this stream, so its calls in a pass need not wait for the GPU. */
CZ_API void *cz_gpu_stream(const cz_gpu *gpu);

#endif
