/* Runs zero_train's loop on one rank, with zero_train's flags, and prints the bytes that the host's
 * optimizer kernels read and wrote. The linker hands the engine the counting kernels. */
#include <czero/comm.h>
#include <stdatomic.h>
#include <stdio.h>

#include "core/numbers.h"
#include "optim/kernels.h"
#include "tools/cli/console.h"
#include "tools/cli/flags.h"
#include "train/args/flags.h"
#include "train/loop/trainer.h"

static cz_optim_kernels real;
static atomic_size_t moved_nbytes;

static size_t updated_nbytes(const cz_adamw *adamw, const cz_segment *segment)
{
    const size_t grad_nbytes = segment->numel * cz_dtype_nbytes(adamw->grad_dtype);
    const size_t weight_nbytes = segment->numel * cz_dtype_nbytes(adamw->weight_dtype);
    if (segment->blocks) {
        const size_t n_blocks = cz_divide_up(segment->numel, CZ_BLOCK_NUMEL);
        return grad_nbytes + 2 * (weight_nbytes + n_blocks * sizeof(cz_state_block));
    }
    const size_t state_nbytes = 3 * segment->numel * sizeof(float);
    return grad_nbytes + 2 * state_nbytes + (segment->weight ? weight_nbytes : 0);
}

static cz_status count_adamw(void *context, const cz_adamw *adamw, const cz_segment *segments,
                             size_t n_segments, cz_error *err)
{
    for (size_t i = 0; i < n_segments; i++)
        moved_nbytes += updated_nbytes(adamw, &segments[i]);
    return real.adamw(context, adamw, segments, n_segments, err);
}

static cz_status count_sum_squares(void *context, cz_dtype grad_dtype, const cz_segment *segments,
                                   size_t n_segments, double *sums, cz_error *err)
{
    for (size_t i = 0; i < n_segments; i++)
        moved_nbytes += segments[i].numel * cz_dtype_nbytes(grad_dtype);
    return real.sum_squares(context, grad_dtype, segments, n_segments, sums, err);
}

static cz_status count_accumulate(void *context, void *dst, cz_dtype dst_dtype, const void *src,
                                  cz_dtype src_dtype, size_t numel, bool add, cz_error *err)
{
    moved_nbytes +=
        numel * (cz_dtype_nbytes(src_dtype) + (add ? 2 : 1) * cz_dtype_nbytes(dst_dtype));
    return real.accumulate(context, dst, dst_dtype, src, src_dtype, numel, add, err);
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the names are the linker's. */
cz_optim_kernels __real_cz_optim_cpu_kernels(cz_isa isa);
cz_optim_kernels __wrap_cz_optim_cpu_kernels(cz_isa isa);

cz_optim_kernels __wrap_cz_optim_cpu_kernels(cz_isa isa)
{
    real = __real_cz_optim_cpu_kernels(isa);
    return (cz_optim_kernels){.name = real.name,
                              .context = real.context,
                              .adamw = count_adamw,
                              .sum_squares = count_sum_squares,
                              .accumulate = count_accumulate};
}
/* NOLINTEND(bugprone-reserved-identifier) */

static cz_status train(cz_train_options *options, const cz_log *log, cz_error *err)
{
    cz_comm *comm = NULL;
    cz_train_result result;
    CZ_TRY(cz_train_options_settle(options, err));
    CZ_TRY(cz_comm_create(&(cz_transport)CZ_TRANSPORT_INIT, &comm, err));
    const cz_status status = cz_train(options, comm, log, NULL, &result, err);
    cz_comm_destroy(comm);
    return status;
}

int main(int argc, char **argv)
{
    cz_console console = cz_console_start("bench_host_bytes");
    const cz_log log = cz_console_log(&console);
    cz_train_options options = cz_train_options_default();
    cz_args args;
    cz_error err;
    cz_status status = cz_args_parse(&cz_train_command, argc, argv, &options, &args, &err);
    if (status == CZ_OK) {
        status = train(&options, &log, &err);
        cz_args_clear(&args);
    }
    if (status != CZ_OK) {
        cz_console_error(&console, err.message);
        return 1;
    }
    cz_console_finish(&console);
    printf("%zu\n", atomic_load(&moved_nbytes));
    return 0;
}
