#include "core/crc.h"

#include <libdeflate.h>
#include <zlib.h>

uint32_t cz_crc32(uint32_t crc, const void *data, size_t nbytes)
{
    /* For NULL, libdeflate would start again. */
    return nbytes > 0 ? libdeflate_crc32(crc, data, nbytes) : crc;
}

uint32_t cz_crc32_part(uint32_t crc, size_t later_nbytes)
{
    return (uint32_t)crc32_combine(crc, 0, (z_off_t)later_nbytes);
}
