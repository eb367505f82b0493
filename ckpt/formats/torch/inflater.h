/* Reading at any offset of deflated records, which PyTorch never writes but a zip tool does. */
#ifndef CZ_CKPT_FORMATS_TORCH_INFLATER_H
#define CZ_CKPT_FORMATS_TORCH_INFLATER_H

#include "ckpt/formats/torch/records.h"

/* Remembers where a few recent reads ended. A read that lies before all of them starts over. */
typedef struct cz_inflater cz_inflater;

/* Makes the inflater if `*inflater` is NULL. */
cz_status cz_inflate(cz_inflater **inflater, cz_file *file, const cz_storage_record *record,
                     size_t offset, void *dst, size_t nbytes, cz_error *err);
void cz_inflater_free(cz_inflater *inflater); /* Accepts NULL. */

#endif
