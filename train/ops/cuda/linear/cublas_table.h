/* cuBLAS's functions, from a library that only the trainer's ops load. Call cublasGemmEx() as
 * cz_cublas.GemmEx(). */
#ifndef CZ_TRAIN_OPS_CUDA_LINEAR_CUBLAS_TABLE_H
#define CZ_TRAIN_OPS_CUDA_LINEAR_CUBLAS_TABLE_H

#include <cublasLt.h>
#include <cublas_v2.h>

#include "core/error.h"

/* By the names that the library exports, some of which its headers hide behind others. */
#define CZ_CUBLAS_FUNCTIONS(X)                                                                     \
    X(Create_v2)                                                                                   \
    X(Destroy_v2)                                                                                  \
    X(GemmEx)                                                                                      \
    X(GemmStridedBatchedEx)                                                                        \
    X(GetStatusString)                                                                             \
    X(SetMathMode)                                                                                 \
    X(SetStream_v2)                                                                                \
    X(SetWorkspace_v2)                                                                             \
    X(LtCreate)                                                                                    \
    X(LtDestroy)                                                                                   \
    X(LtMatmul)                                                                                    \
    X(LtMatmulAlgoCheck)                                                                           \
    X(LtMatmulAlgoConfigGetAttribute)                                                              \
    X(LtMatmulAlgoGetHeuristic)                                                                    \
    X(LtMatmulDescInit_internal)                                                                   \
    X(LtMatmulDescSetAttribute)                                                                    \
    X(LtMatmulPreferenceInit_internal)                                                             \
    X(LtMatmulPreferenceSetAttribute)                                                              \
    X(LtMatrixLayoutInit_internal)

#define CZ_CUBLAS_FIELD(name) __typeof__(cublas##name) *(name);

typedef struct cz_cublas_table {
    CZ_CUBLAS_FUNCTIONS(CZ_CUBLAS_FIELD)
} cz_cublas_table;

/* Empty until cz_cublas_load() has succeeded. */
extern cz_cublas_table cz_cublas;

/* Any thread may call it, any number of times. CZ_ERR_UNSUPPORTED if there is no cuBLAS of the
 * major version that the module was built with. */
cz_status cz_cublas_load(cz_error *err);

#endif
