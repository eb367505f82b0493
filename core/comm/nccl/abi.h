/* The part of NCCL's ABI that czero uses, so that a build needs no nccl.h. NCCL keeps it for all of
 * version 2. tests/install/nccl_abi.cpp holds it to the real header. */
#ifndef CZ_CORE_COMM_NCCL_ABI_H
#define CZ_CORE_COMM_NCCL_ABI_H

#include <driver_types.h>
#include <limits.h>
#include <stddef.h>

/* 2.18, as ncclGetVersion() gives it: the first that has all of the functions below. */
#define CZ_OLDEST_NCCL 21800

typedef struct ncclComm *ncclComm_t;

typedef struct {
    char internal[128];
} ncclUniqueId;

typedef enum {
    ncclSuccess = 0,
    ncclRemoteError = 6,
    ncclInProgress = 7
} ncclResult_t;
typedef enum {
    ncclSum = 0
} ncclRedOp_t;
typedef enum {
    ncclUint8 = 1,
    ncclFloat16 = 6,
    ncclFloat32 = 7,
    ncclBfloat16 = 9
} ncclDataType_t;

/* As in the oldest NCCL. A newer one goes by `size` and `version`, and fills in the rest. */
typedef struct {
    size_t size;
    unsigned magic;
    unsigned version;
    int blocking;
    int cgaClusterSize;
    int minCTAs;
    int maxCTAs;
    const char *netName;
    int splitShare;
} ncclConfig_t;

/* Leaves every choice to NCCL. */
#define CZ_NCCL_CONFIG_INIT                                                                        \
    {                                                                                              \
        sizeof(ncclConfig_t), 0xcafebeef, CZ_OLDEST_NCCL, INT_MIN, INT_MIN, INT_MIN, INT_MIN,      \
            NULL, INT_MIN                                                                          \
    }

/* X(result, name without "nccl", parameters...) for each function. */
#define CZ_NCCL_FUNCTIONS(X)                                                                       \
    X(ncclResult_t, GetVersion, int *)                                                             \
    X(const char *, GetErrorString, ncclResult_t)                                                  \
    X(const char *, GetLastError, ncclComm_t)                                                      \
    X(ncclResult_t, GetUniqueId, ncclUniqueId *)                                                   \
    X(ncclResult_t, CommInitRank, ncclComm_t *, int, ncclUniqueId, int)                            \
    X(ncclResult_t, CommInitRankConfig, ncclComm_t *, int, ncclUniqueId, int, ncclConfig_t *)      \
    X(ncclResult_t, CommSplit, ncclComm_t, int, int, ncclComm_t *, ncclConfig_t *)                 \
    X(ncclResult_t, CommGetAsyncError, ncclComm_t, ncclResult_t *)                                 \
    X(ncclResult_t, CommAbort, ncclComm_t)                                                         \
    X(ncclResult_t, CommDestroy, ncclComm_t)                                                       \
    X(ncclResult_t, GroupStart, void)                                                              \
    X(ncclResult_t, GroupEnd, void)                                                                \
    X(ncclResult_t, Send, const void *, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t)     \
    X(ncclResult_t, Recv, void *, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t)           \
    X(ncclResult_t, AllGather, const void *, void *, size_t, ncclDataType_t, ncclComm_t,           \
      cudaStream_t)                                                                                \
    X(ncclResult_t, ReduceScatter, const void *, void *, size_t, ncclDataType_t, ncclRedOp_t,      \
      ncclComm_t, cudaStream_t)

#endif
