/* Compiles only if czero's declarations of NCCL agree with NCCL's own header. */
#include <nccl.h>

#include <climits>
#include <cstddef>
#include <type_traits>

namespace ours
{
#include "core/comm/nccl/abi.h"
constexpr ncclConfig_t config = CZ_NCCL_CONFIG_INIT;
} // namespace ours

constexpr ncclConfig_t config = NCCL_CONFIG_INITIALIZER;

#define SAME_VALUE(name) static_assert(int{ours::name} == int{name})
#define SAME_LAYOUT(type)                                                                          \
    static_assert(sizeof(ours::type) == sizeof(type) && alignof(ours::type) == alignof(type))
#define SAME_OPTION(name)                                                                          \
    static_assert(offsetof(ours::ncclConfig_t, name) == offsetof(ncclConfig_t, name) &&            \
                  ours::config.name == config.name)
#define SAME_SIGNATURE(result, name, ...)                                                          \
    static_assert(std::is_same_v<decltype(nccl##name), result(__VA_ARGS__)>);

SAME_VALUE(ncclSuccess);
SAME_VALUE(ncclRemoteError);
SAME_VALUE(ncclInProgress);
SAME_VALUE(ncclSum);
SAME_VALUE(ncclUint8);
SAME_VALUE(ncclFloat16);
SAME_VALUE(ncclFloat32);
SAME_VALUE(ncclBfloat16);

SAME_LAYOUT(ncclComm_t);
SAME_LAYOUT(ncclUniqueId);
SAME_LAYOUT(ncclResult_t);
SAME_LAYOUT(ncclRedOp_t);
SAME_LAYOUT(ncclDataType_t);

SAME_OPTION(magic);
SAME_OPTION(blocking);
SAME_OPTION(cgaClusterSize);
SAME_OPTION(minCTAs);
SAME_OPTION(maxCTAs);
SAME_OPTION(netName);
SAME_OPTION(splitShare);
static_assert(offsetof(ours::ncclConfig_t, version) == offsetof(ncclConfig_t, version));
static_assert(CZ_OLDEST_NCCL == NCCL_VERSION(2, 18, 0));

CZ_NCCL_FUNCTIONS(SAME_SIGNATURE)
