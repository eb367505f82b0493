#include "ckpt/formats/deepspeed/flat.h"

#include <math.h>

#include "core/dtype.h"
#include "core/numbers.h"

bool cz_ds_flatten(const cz_torch_tensor *tensor, cz_ds_flat *out)
{
    const size_t numel = cz_shape_numel(&tensor->shape);
    size_t stride = 1;
    for (size_t i = tensor->shape.n_dims; numel > 0 && i-- > 0;) {
        if (tensor->shape.dims[i] != 1 && tensor->strides[i] != stride)
            return false;
        stride *= tensor->shape.dims[i];
    }
    *out = (cz_ds_flat){tensor->dtype, tensor->storage, tensor->offset, numel};
    return true;
}

bool cz_ds_describe_flat(const cz_torch_file *file, const cz_value *value, cz_ds_flat *out)
{
    cz_torch_tensor tensor;
    return cz_value_type_of(value) == CZ_VALUE_TENSOR &&
           cz_torch_describe(file, value, "", &tensor, NULL) == CZ_OK &&
           cz_ds_flatten(&tensor, out);
}

cz_torch_tensor cz_ds_slice(const cz_ds_flat *flat, size_t begin, size_t numel)
{
    return (cz_torch_tensor){
        .dtype = flat->dtype,
        .shape = {1, {numel}},
        .storage = flat->storage,
        .offset = flat->offset + begin,
        .strides = {1},
    };
}

cz_status cz_ds_hash_sample(cz_torch_file *file, const cz_torch_tensor *tensor, cz_dtype dtype,
                            uint64_t *out, cz_error *err)
{
    const size_t numel = cz_min(cz_shape_numel(&tensor->shape), CZ_DS_SAMPLE_NUMEL);
    double stored[CZ_DS_SAMPLE_NUMEL]; /* Room for any type. */
    double rounded[CZ_DS_SAMPLE_NUMEL];
    float values[CZ_DS_SAMPLE_NUMEL];
    if (numel > 0)
        CZ_TRY(cz_torch_read(file, tensor, 0, numel, stored, err));
    cz_convert(rounded, dtype, stored, tensor->dtype, numel);
    cz_convert(values, CZ_FP32, rounded, dtype, numel);
    /* Devices differ in the NaN that they make, and in whether they keep subnormals. */
    for (size_t i = 0; i < numel; i++) {
        if (!isnormal(values[i]))
            values[i] = 0;
    }
    *out = cz_hash_bytes(0, values, numel * sizeof *values);
    return CZ_OK;
}
