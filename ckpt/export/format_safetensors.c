#include <string.h>

#include "ckpt/export/export.h"
#include "ckpt/export/plan.h"
#include "ckpt/formats/safetensors/safetensors.h"
#include "core/dtype.h"
#include "core/json.h"
#include "core/memory.h"
#include "core/numbers.h"

#define WIDEST_NBYTES 8
/* transformers before version 5 refuses a file without this metadata. */
#define OPENING "{\"__metadata__\":{\"format\":\"pt\"}"
#define TELLING_NBYTES 4096

static cz_status describe(const cz_out_file *out, const cz_out_tensor *tensor, cz_string *json,
                          cz_error *err)
{
    if (strcmp(tensor->entry->name, "__metadata__") == 0)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "cannot write %s: safetensors has no room for a tensor named "
                       "\"__metadata__\"; choose another format",
                       cz_file_path(out->file));
    CZ_TRY(cz_string_append(json, ",", 1, err));
    CZ_TRY(cz_json_quote(json, tensor->entry->name, err));
    return cz_string_format(
        json, err, ":{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":[%zu,%zu]}",
        cz_safetensors_dtype_name(tensor->dtype), cz_shape_text(&tensor->entry->shape).text,
        tensor->offset, tensor->offset + tensor->nbytes);
}

/* Sets offsets from the start of the data. The widest type goes first, which aligns each tensor. */
static cz_status format_header(cz_out_file *out, cz_string *json, size_t *data_nbytes,
                               cz_error *err)
{
    CZ_TRY(cz_string_format(json, err, OPENING));
    for (size_t width = WIDEST_NBYTES; width > 0; width /= 2) {
        for (size_t i = 0; i < out->n_tensors; i++) {
            cz_out_tensor *tensor = &out->tensors[i];
            if (cz_dtype_nbytes(tensor->dtype) != width)
                continue;
            tensor->offset = *data_nbytes;
            *data_nbytes += tensor->nbytes;
            CZ_TRY(describe(out, tensor, json, err));
        }
    }
    const size_t n_spaces = cz_round_up(json->length + 1, WIDEST_NBYTES) - (json->length + 1);
    CZ_TRY(cz_string_format(json, err, "}%*s", (int)n_spaces, ""));
    if (json->length > CZ_SAFETENSORS_MAX_HEADER_NBYTES)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "cannot write %s: %zu tensors need a header of more than safetensors' 100 "
                       "MB; write a folder of shards, or another format",
                       cz_file_path(out->file), out->n_tensors);
    return CZ_OK;
}

static cz_status lay_out(cz_out_file *out, cz_error *err)
{
    cz_string header = {0};
    size_t data_nbytes = 0;
    cz_status status;

    CZ_TRY_CLEANUP(format_header(out, &header, &data_nbytes, err));
    const uint64_t header_nbytes = header.length;
    const size_t data_offset = sizeof header_nbytes + header.length;
    for (size_t i = 0; i < out->n_tensors; i++)
        out->tensors[i].offset += data_offset;
    CZ_TRY_CLEANUP(cz_file_reserve(out->file, data_offset + data_nbytes, err));
    CZ_TRY_CLEANUP(cz_file_write(out->file, 0, &header_nbytes, sizeof header_nbytes, err));
    status = cz_file_write(out->file, sizeof header_nbytes, header.data, header.length, err);

cleanup:
    free(header.data);
    return status;
}

/* Only this writer has spaces between a shape's sizes, and none in the rest of the header. */
bool cz_is_exported_safetensors(const cz_fs *fs, const char *path)
{
    cz_file *file = NULL;
    char start[sizeof(uint64_t) + TELLING_NBYTES + 1] = {0};
    if (cz_file_open(fs, path, &file, NULL) == CZ_OK)
        cz_file_read(file, 0, start, cz_min(sizeof start - 1, cz_file_nbytes(file)), NULL);
    cz_file_close(file);
    uint64_t header_nbytes;
    memcpy(&header_nbytes, start, sizeof header_nbytes);
    char *header = start + sizeof header_nbytes;
    header[cz_min(header_nbytes, TELLING_NBYTES)] = '\0';
    return cz_starts_with(header, OPENING) && strstr(header, ", ");
}

const cz_out_format cz_out_safetensors = {.tensor_overhead_nbytes = 96, .lay_out = lay_out};
