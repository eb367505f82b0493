/* The CRC-32 of zip and zlib. */
#ifndef CZ_CORE_CRC_H
#define CZ_CORE_CRC_H

#include <stddef.h>
#include <stdint.h>

/* Start from 0, or continue from an earlier result. */
uint32_t cz_crc32(uint32_t crc, const void *data, size_t nbytes);

/* The CRC of a whole is the exclusive or of one part for each of its pieces. Returns the part of a
 * piece that has this CRC and is followed by `later_nbytes`. */
uint32_t cz_crc32_part(uint32_t crc, size_t later_nbytes);

#endif
