/* A pass through a pipeline: cz_comm_set_stages() divides the ranks, and cz_params_place() the
 * model. A rank holds only the units of its stage, which the stage's ranks shard as the config
 * says. The n-th rank of each stage works with the n-th of the next. In this header,
 * "stage" always means a pipeline stage.
 *
 * A unit that stages share has a copy on each. The step sums their gradients, so the copies keep
 * the same bits. Steps, saves and all other collective calls are those of any engine. */
#ifndef CZERO_PIPELINE_H
#define CZERO_PIPELINE_H

#include <czero/engine.h>

/* This stage's part of a micro-batch, in one direction. The memory is on the engine's device,
 * and valid on cz_gpu_stream() during the call. */
typedef struct cz_stage_call {
    size_t micro_batch;
    /* Where to keep its activations until its backward. It is below the number of micro-batches,
     * and below that of the stages from this one on. */
    size_t slot;
    const void *input; /* What the stage before, in this direction, has sent. */
    size_t input_nbytes;
    /* Room for the engine's `handover_nbytes`. NULL at the pipeline's end, and in a backward if
     * nothing trains on an earlier stage. */
    void *output;
    size_t output_nbytes; /* Starts at 0. Set it to what was written. */
} cz_stage_call;

typedef struct cz_pipeline_pass {
    size_t size;
    /* The same on all ranks. A rank that has fewer does nothing in the calls for the rest. */
    size_t n_micro_batches;
    void *context;
    /* These make the calls of a pass, from acquire to reduce, for the units of this stage. */
    cz_status (*forward)(void *context, cz_stage_call *call, cz_error *err);
    /* NULL on all ranks: only evaluate. It is not called where nothing trains up to this stage. */
    cz_status (*backward)(void *context, cz_stage_call *call, cz_error *err);
} cz_pipeline_pass;

#define CZ_PIPELINE_PASS_INIT                                                                      \
    {                                                                                              \
        .size = sizeof(cz_pipeline_pass)                                                           \
    }

/* Collective. Takes the micro-batches through the stages, each of which alternates one forward and
 * one backward once the pipeline is full. A call that fails stops the engine on all ranks. With one
 * stage this is a plain loop. */
CZ_API cz_status cz_engine_run_pipeline(cz_engine *engine, const cz_pipeline_pass *pass,
                                        cz_error *err);

#endif
