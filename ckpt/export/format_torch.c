/* torch.save()'s format: a zip of a pickled dict and a member for each storage. The pickle keeps
 * to the part of protocol 2 that torch.load(weights_only=True) takes. */
#include <stdio.h>
#include <string.h>

#include "ckpt/export/plan.h"
#include "ckpt/export/zip_write.h"
#include "core/dtype.h"
#include "core/memory.h"
#include "core/numbers.h"

enum opcode {
    OP_PROTO = 0x80,
    OP_STOP = '.',
    OP_MARK = '(',
    OP_TUPLE = 't',
    OP_EMPTY_TUPLE = ')',
    OP_EMPTY_DICT = '}',
    OP_SETITEM = 's',
    OP_BININT1 = 'K',
    OP_BININT = 'J',
    OP_LONG1 = 0x8a,
    OP_NEWFALSE = 0x89,
    OP_BINUNICODE = 'X',
    OP_GLOBAL = 'c',
    OP_REDUCE = 'R',
    OP_BINPERSID = 'Q',
    OP_BINPUT = 'q',
    OP_BINGET = 'h',
};

/* The globals, by their place in the pickle's memo. A storage's class has its dtype's. */
enum {
    REBUILD_TENSOR = CZ_BOOL + 1,
    ORDERED_DICT,
    N_GLOBALS
};

static const char *const globals[N_GLOBALS] = {
    [CZ_FP32] = "torch\nFloatStorage\n",
    [CZ_BF16] = "torch\nBFloat16Storage\n",
    [CZ_FP16] = "torch\nHalfStorage\n",
    [CZ_FP64] = "torch\nDoubleStorage\n",
    [CZ_INT64] = "torch\nLongStorage\n",
    [CZ_INT32] = "torch\nIntStorage\n",
    [CZ_INT16] = "torch\nShortStorage\n",
    [CZ_INT8] = "torch\nCharStorage\n",
    [CZ_UINT8] = "torch\nByteStorage\n",
    [CZ_BOOL] = "torch\nBoolStorage\n",
    [REBUILD_TENSOR] = "torch._utils\n_rebuild_tensor_v2\n",
    [ORDERED_DICT] = "collections\nOrderedDict\n",
};

/* After a failure, which `status` keeps, nothing more is added. */
typedef struct pickler {
    cz_string bytes;
    bool is_in_memo[N_GLOBALS];
    cz_status status;
    cz_error *err;
} pickler;

static void put_bytes(pickler *p, const void *bytes, size_t nbytes)
{
    if (p->status == CZ_OK)
        p->status = cz_string_append(&p->bytes, bytes, nbytes, p->err);
}

static void put_op(pickler *p, enum opcode op)
{
    put_bytes(p, &(unsigned char){(unsigned char)op}, 1);
}

static void put_op_with(pickler *p, enum opcode op, uint64_t argument, size_t argument_nbytes)
{
    put_op(p, op);
    put_bytes(p, &argument, argument_nbytes);
}

static void put_size(pickler *p, uint64_t value)
{
    if (value <= UINT8_MAX) {
        put_op_with(p, OP_BININT1, value, 1);
    } else if (value <= INT32_MAX) {
        put_op_with(p, OP_BININT, value, 4);
    } else {
        put_op_with(p, OP_LONG1, sizeof value, 1);
        put_bytes(p, &value, sizeof value);
    }
}

static void put_sizes(pickler *p, const size_t *values, size_t count)
{
    put_op(p, OP_MARK);
    for (size_t i = 0; i < count; i++)
        put_size(p, values[i]);
    put_op(p, OP_TUPLE);
}

static void put_text(pickler *p, const char *text)
{
    put_op_with(p, OP_BINUNICODE, strlen(text), 4);
    put_bytes(p, text, strlen(text));
}

static void put_global(pickler *p, size_t index)
{
    if (!p->is_in_memo[index]) {
        put_op(p, OP_GLOBAL);
        put_bytes(p, globals[index], strlen(globals[index]));
    }
    put_op_with(p, p->is_in_memo[index] ? OP_BINGET : OP_BINPUT, index, 1);
    p->is_in_memo[index] = true;
}

/* A storage's key is the place in the file of the first tensor that uses it. */
static void put_storage(pickler *p, const cz_out_file *out, const cz_out_tensor *tensor)
{
    char key[24];
    snprintf(key, sizeof key, "%td", (tensor->same_as ? tensor->same_as : tensor) - out->tensors);
    put_op(p, OP_MARK);
    put_text(p, "storage");
    put_global(p, tensor->dtype);
    put_text(p, key);
    put_text(p, "cpu");
    put_size(p, cz_shape_numel(&tensor->entry->shape));
    put_op(p, OP_TUPLE);
    put_op(p, OP_BINPERSID);
}

/* _rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, hooks) */
static void put_tensor(pickler *p, const cz_out_file *out, const cz_out_tensor *tensor)
{
    const cz_shape *shape = &tensor->entry->shape;
    size_t strides[CZ_MAX_DIMS] = {0};
    for (size_t i = shape->n_dims, stride = 1; i > 0; i--) {
        strides[i - 1] = stride;
        stride *= cz_max(shape->dims[i - 1], 1);
    }
    put_global(p, REBUILD_TENSOR);
    put_op(p, OP_MARK);
    put_storage(p, out, tensor);
    put_size(p, 0);
    put_sizes(p, shape->dims, shape->n_dims);
    put_sizes(p, strides, shape->n_dims);
    put_op(p, OP_NEWFALSE);
    put_global(p, ORDERED_DICT);
    put_op(p, OP_EMPTY_TUPLE);
    put_op(p, OP_REDUCE);
    put_op(p, OP_TUPLE);
    put_op(p, OP_REDUCE);
}

static cz_status add_pickle(cz_zip_writer *zip, const cz_out_file *out, cz_error *err)
{
    pickler p = {.err = err};
    put_op_with(&p, OP_PROTO, 2, 1);
    put_op(&p, OP_EMPTY_DICT);
    for (size_t i = 0; i < out->n_tensors; i++) {
        put_text(&p, out->tensors[i].entry->name);
        put_tensor(&p, out, &out->tensors[i]);
        put_op(&p, OP_SETITEM);
    }
    put_op(&p, OP_STOP);
    if (p.status == CZ_OK)
        p.status = cz_zip_write_bytes(zip, "archive/data.pkl", p.bytes.data, p.bytes.length, err);
    free(p.bytes.data);
    return p.status;
}

static cz_status add_members(cz_zip_writer *zip, cz_out_file *out, cz_error *err)
{
    CZ_TRY(add_pickle(zip, out, err));
    CZ_TRY(cz_zip_write_bytes(zip, "archive/byteorder", "little", 6, err));
    for (size_t i = 0; i < out->n_tensors; i++) {
        cz_out_tensor *tensor = &out->tensors[i];
        char name[CZ_ZIP_WRITE_MAX_NAME_NBYTES];
        snprintf(name, sizeof name, "archive/data/%zu", i);
        if (!tensor->same_as)
            CZ_TRY(
                cz_zip_write_member(zip, name, tensor->nbytes, tensor->crc, &tensor->offset, err));
    }
    CZ_TRY(cz_zip_write_bytes(zip, "archive/version", "3\n", 2, err));
    return cz_zip_write_end(zip, err);
}

/* The headers hold the data's checksums, so they are only measured now. */
static cz_status lay_out(cz_out_file *out, cz_error *err)
{
    cz_zip_writer zip = {0};
    const cz_status status = add_members(&zip, out, err);
    free(zip.directory.data);
    CZ_TRY(status);
    return cz_file_reserve(out->file, zip.nbytes, err);
}

static cz_status finish(cz_out_file *out, cz_error *err)
{
    cz_zip_writer zip = {.file = out->file};
    const cz_status status = add_members(&zip, out, err);
    free(zip.directory.data);
    return status;
}

const cz_out_format cz_out_torch = {
    .shares_ties = true,
    .needs_crcs = true,
    .tensor_overhead_nbytes = 256,
    .lay_out = lay_out,
    .finish = finish,
};
