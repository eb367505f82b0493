/* The limits on a PyTorch file. A state dict of a million tensors is within all of them. */
#ifndef CZ_CKPT_FORMATS_TORCH_LIMITS_H
#define CZ_CKPT_FORMATS_TORCH_LIMITS_H

#include "core/numbers.h"

#define CZ_TORCH_MAX_RECORDS ((size_t)1 << 22)
#define CZ_PICKLE_MAX_NBYTES CZ_GIB
#define CZ_PICKLE_MAX_OPCODES ((size_t)1 << 26)
#define CZ_PICKLE_MAX_DEPTH 1000
#define CZ_PICKLE_MAX_VALUES_NBYTES (512 * CZ_MIB)
#define CZ_PICKLE_MAX_TEXT_NBYTES (64 * CZ_KIB) /* A longer text is skipped, like bytes. */
#define CZ_PICKLE_MAX_NAME_NBYTES CZ_KIB /* Of a class with its module, or a storage's key. */
/* Calls such as list(x) copy items. All of them together may copy this many for each opcode. */
#define CZ_PICKLE_MAX_COPIES 16

#endif
