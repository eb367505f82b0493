/* NCCL's functions, from a library that is loaded only when there are several ranks. Call
 * ncclSend() as cz_nccl.Send(). A function is added by its line in abi.h. */
#ifndef CZ_CORE_COMM_NCCL_API_H
#define CZ_CORE_COMM_NCCL_API_H

#include "core/comm/nccl/abi.h"
#include "core/error.h"

#define CZ_NCCL_FIELD(result, name, ...) result (*name)(__VA_ARGS__); /* NOLINT(*-parentheses) */

typedef struct cz_nccl_api {
    CZ_NCCL_FUNCTIONS(CZ_NCCL_FIELD)
} cz_nccl_api;

/* Empty until cz_nccl_load() has succeeded. */
extern cz_nccl_api cz_nccl;

/* Takes the NCCL that the process has already, such as PyTorch's, or else loads one. Any thread may
 * call it, any number of times. CZ_ERR_UNSUPPORTED if there is none, or only too old a one. */
cz_status cz_nccl_load(cz_error *err);

#endif
