/* The ZeRO engine: it owns the weights, gradients and AdamW state of the declared parameters.
 *
 *     for each micro-batch:
 *         forward, unit by unit:   acquire, weight..., release
 *         backward, unit by unit:  acquire, weight..., gradient..., release, reduce
 *     step
 *
 * The calls before a step make up a pass. Ranks need not make the same calls in a pass: one that
 * skips a unit, repeats it or has no data still serves the others, from its next call that
 * communicates. The result is that of one process on the sum of all gradients.
 *
 * A failed call in a pass or a step stops the engine on all ranks: each gets the same error from
 * its next call that communicates, and from every call after. Only destroying it is left. The
 * exception is a lost GPU or connection: see cz_comm_is_broken().
 *
 * With a GPU, weights and gradients are in its memory, and are valid on cz_gpu_stream(). */
#ifndef CZERO_ENGINE_H
#define CZERO_ENGINE_H

#include <czero/ckpt.h>
#include <czero/comm.h>
#include <czero/config.h>
#include <czero/gpu.h>
#include <czero/params.h>
#include <czero/table.h>

typedef struct cz_engine cz_engine;

/* Supplies the memory in which weights are whole, for a caller that keeps views of them, as
 * autograd does. It is on the engine's device, aligned to 64 bytes, and free for use on
 * cz_gpu_stream(). */
typedef struct cz_allocator {
    size_t size;
    void *context;
    /* Where weights are sharded, a unit takes one block whenever it is gathered, and a tensor lies
     * at the same offset each time, until the frozen set changes. Otherwise its blocks are
     * `lasting`: up to two, and new ones, taken first, when its frozen set changes. */
    cz_status (*take)(void *context, size_t unit, size_t nbytes, bool lasting, void **out,
                      cz_error *err);
    void (*give)(void *context, size_t unit, void *block);
} cz_allocator;

#define CZ_ALLOCATOR_INIT                                                                          \
    {                                                                                              \
        .size = sizeof(cz_allocator)                                                               \
    }

typedef struct cz_engine_options {
    size_t size;
    const cz_config *config;
    const cz_params *params;
    cz_comm *comm; /* Must outlive the engine. NULL: one rank. */
    cz_gpu *gpu;   /* Opened with `comm`, and likewise. NULL: the CPU. */
    /* Set one of these two. A tensor is found under any of its names. */
    cz_table *weights; /* Start from these weights. */
    cz_ckpt *resume;   /* Continue from this checkpoint, whatever its ZeRO stage and ranks. */
    const cz_allocator *allocator; /* Copied. NULL: the engine's own memory. */
    /* Where an unnamed file keeps the exact values of frozen tensors that 16-bit weights round.
     * NULL: $TMPDIR, or else /var/tmp. */
    const char *spill_dir;
    /* RAM that this rank has yet to fill for itself, as with activations. The engine refuses to
     * start, with CZ_ERR_MEMORY, unless that and its own memory fit for all ranks of a machine. */
    size_t caller_nbytes;
    /* Hold only the weights, in their working type, as if all were frozen. It cannot save. */
    bool evaluate_only;
    /* Set aside the RAM for background saves now, if it fits, so that the first is quick too. */
    bool reserve_snapshot;
    size_t handover_nbytes; /* The most that a pipeline stage sends to another at once. */
    /* With an offload ratio of "auto", the GPU keeps as much state as leaves the engine within
     * this. 0: as much as fits in half of the memory that would otherwise stay free. */
    size_t max_gpu_nbytes;
    /* The caller has memory of its own for each gradient, as autograd has, and lets the engine work
     * in it. See cz_engine_give_gradients(). */
    bool lends_gradients;
    /* Where weights are sharded, units that fit in this much are retained: once gathered, they stay
     * so until their weights change. It comes on top of `max_gpu_nbytes`, and changes no result. */
    size_t max_retained_nbytes;
} cz_engine_options;

/* For `max_retained_nbytes`: what DeepSpeed holds under the config's stage3_max_live_parameters and
 * stage3_max_reuse_distance. On the CPU that is nothing, unless the config gives the former. */
#define CZ_AS_CONFIGURED SIZE_MAX

#define CZ_ENGINE_OPTIONS_INIT                                                                     \
    {                                                                                              \
        .size = sizeof(cz_engine_options)                                                          \
    }

/* Collective. Each rank reads only what it keeps. Fails if no parameter trains. */
CZ_API cz_status cz_engine_create(const cz_engine_options *options, cz_engine **out, cz_error *err);
CZ_API void cz_engine_destroy(cz_engine *engine); /* Not collective. */

typedef struct cz_engine_info {
    size_t size;
    cz_dtype dtype;    /* Of the weights and gradients that the caller sees. */
    double loss_scale; /* Multiply the next pass's loss by this. It is 1 except in fp16. */
    uint64_t n_steps;  /* Skipped ones included. */
    uint64_t n_skipped;
    size_t numel;           /* Of the whole model, counting a tied tensor once. */
    size_t trainable_numel; /* The part of it that trains. */
    /* What a rank holds for the whole run. */
    size_t weight_nbytes;
    size_t gradient_nbytes;
    size_t state_nbytes;
    size_t working_nbytes;  /* For the units in use or retained, and for moving them. */
    size_t gpu_nbytes;      /* The part of those four that is on the GPU. */
    size_t snapshot_nbytes; /* The RAM that it holds besides, for background saves. */
    const char *warning;    /* NULL, or why the run is slower than it could be. */
    const char *kernel;     /* The AdamW kernel in use, such as "avx2". */
    const char *config;     /* As JSON, with every value decided. It belongs to the engine. */
    bool shards_weights;    /* False: a tensor's weights stay where they are between acquires. */
    /* A step may return before its update has ended. A unit's weights are then the new ones only
     * once it has been acquired, or once the pass has ended. */
    bool overlaps_update;
    size_t disk_nbytes; /* The part of what a rank holds that is in NVMe offload's files. */
    /* It takes up `lends_gradients`, as a lone rank does that accumulates in the weights' type and
     * offloads nothing. Then it has not allocated its `gradient_nbytes`. */
    bool borrows_gradients;
    bool accumulates_in_place; /* Gradients go straight into their sum, and need no reduce. */
} cz_engine_info;

#define CZ_ENGINE_INFO_INIT                                                                        \
    {                                                                                              \
        .size = sizeof(cz_engine_info)                                                             \
    }

CZ_API void cz_engine_get_info(const cz_engine *engine, cz_engine_info *info);

/* The declarations, with what is frozen now. They belong to the engine. */
CZ_API const cz_params *cz_engine_params(const cz_engine *engine);

typedef struct cz_freeze_change {
    const char *name;
    bool frozen;
} cz_freeze_change;

/* Collective, between steps, and with no table of the engine's open. A tensor that freezes keeps
 * its fp32 value and gives up its state. One that unfreezes starts with zero moments and no
 * updates. The units that change are held twice for a moment, one at a time. A request that is
 * refused changes nothing, and a failure to move the tensors stops the engine. */
CZ_API cz_status cz_engine_freeze(cz_engine *engine, const cz_freeze_change *changes,
                                  size_t n_changes, cz_error *err);

typedef enum cz_phase {
    CZ_PHASE_ANY = 0, /* As at the start. */
    CZ_PHASE_FORWARD,
    CZ_PHASE_BACKWARD,
    /* The last before the step, until the pass ends. ZeRO stages 0 and 1 then sum a unit's
     * gradients over the ranks as it is reduced. Write each gradient before the next reduce of any
     * unit, and have every rank either come to this phase or end its pass. */
    CZ_PHASE_LAST_BACKWARD,
    /* The caller may wait for other ranks by its own means. Each collective is negotiated. */
    CZ_PHASE_OUTSIDE,
} cz_phase;

/* Optional: says what this rank does next. Once a phase's collectives have come in the same order
 * on all ranks, the ranks negotiate only its first. A rank that strays from that order serves the
 * rest of it, at the latest in this call. */
CZ_API cz_status cz_engine_set_phase(cz_engine *engine, cz_phase phase, cz_error *err);

/* For a caller with an NCCL communicator of its own: how many collectives of all ranks it has
 * launched on that so far. While the ranks' counts differ, only the ranks that are furthest behind
 * are served, and their weights come through the host, so the two communicators cannot deadlock.
 * Launch those collectives in CZ_PHASE_OUTSIDE. */
CZ_API void cz_engine_note_collectives(cz_engine *engine, uint64_t n_launched);

/* A unit's weights are whole between these two calls, which nest. Write to them only with
 * cz_engine_keep_weight(). */
CZ_API cz_status cz_engine_acquire(cz_engine *engine, size_t unit, cz_error *err);
CZ_API cz_status cz_engine_release(cz_engine *engine, size_t unit, cz_error *err);

/* A hint that the unit is acquired soon. On a GPU it is then gathered while others compute. */
CZ_API cz_status cz_engine_prefetch(cz_engine *engine, size_t unit, cz_error *err);

/* Not collective. Gives up the prefetched and retained units that are not acquired. Their memory
 * goes back to the caller's allocator, if there is one. */
CZ_API cz_status cz_engine_drop_idle(cz_engine *engine, cz_error *err);

/* The weights of a tensor, valid while its unit is acquired, and NULL when it is not. */
CZ_API const void *cz_engine_weight(const cz_engine *engine, size_t tensor);

/* Makes what the caller has written into a tensor's acquired weights its value. Every rank must
 * write the same and call this, but none waits for another. Elements that are as they were keep
 * their fp32 value, and the moments stay. With 8-bit state, the masters of all elements but zeros
 * keep their 8 bits below the weight. */
CZ_API cz_status cz_engine_keep_weight(cz_engine *engine, size_t tensor, cz_error *err);

typedef struct cz_gradient {
    void *data; /* NULL for a frozen tensor. Valid until its unit is reduced. */
    bool add;   /* True: add to what it holds. False: it holds nothing, so write every element. */
} cz_gradient;

/* Where a tensor's gradient goes. This marks the tensor as used: the step leaves one that no rank
 * used untouched. The unit need not be acquired. */
CZ_API cz_status cz_engine_gradient(cz_engine *engine, size_t tensor, cz_gradient *out,
                                    cz_error *err);

/* For gradients that lie in the caller's memory: each is contiguous, on the engine's device and in
 * the weights' type. It copies or adds them to where cz_engine_gradient() points.
 *
 * An engine that borrows gradients keeps a tensor's first of a step where it is, and may write into
 * it, until the step has run or that gradient is discarded. It leaves the addresses that it keeps
 * in `gradients`, and sets the others to NULL. It takes a first gradient in no other way. */
CZ_API cz_status cz_engine_give_gradients(cz_engine *engine, const size_t *tensors,
                                          void **gradients, size_t n_tensors, cz_error *err);

/* Adds the unit's gradients to the accumulated gradient, and gives up their memory. The engine
 * never divides: to get a mean, scale the loss. */
CZ_API cz_status cz_engine_reduce(cz_engine *engine, size_t unit, cz_error *err);

/* Collective, with the same arguments on all ranks. Drops the gradients that these tensors have
 * accumulated in this step. They then count as unused, or with `as_zeros` as having been given
 * zeros. */
CZ_API cz_status cz_engine_discard(cz_engine *engine, const size_t *tensors, size_t n_tensors,
                                   bool as_zeros, cz_error *err);

/* The elements of a tensor's summed gradient that one rank holds. They carry the loss scale. */
typedef struct cz_sum_part {
    void *data; /* NULL if there are none, as for a tensor that no rank has used. */
    size_t numel;
    cz_dtype dtype;
    bool on_host; /* Or else on the GPU. */
} cz_sum_part;

/* Collective, and not in a pipeline. Ends the pass, sums the gradients so far over the ranks, and
 * fills in a part for each declared tensor. Each element is in one rank's part. The caller may read
 * and change them until it next gives a gradient or steps, which goes on from their values. */
CZ_API cz_status cz_engine_open_sum(cz_engine *engine, cz_sum_part *parts, cz_error *err);

/* Collective. Reduces the gradients that are left, and serves the other ranks until all have
 * ended their pass. Every unit must have been released. A step and a save begin with this, so it
 * is needed only before other communication, or after a pass without a step. */
CZ_API cz_status cz_engine_end_pass(cz_engine *engine, cz_error *err);

/* Joins one round in which another rank is known to wait, and asks for nothing. It lets a rank that
 * has no call of its own to make, or a thread beside it, keep the others going. */
CZ_API cz_status cz_engine_serve(cz_engine *engine, cz_error *err);

/* The rounds that this rank has begun: negotiations, and collectives that needed none. All ranks of
 * a pipeline stage count alike. Any thread may call this at any time. */
CZ_API uint64_t cz_engine_n_rounds(const cz_engine *engine);

/* Stops the engine on all ranks because of a failure of the caller's own in the middle of a pass.
 * `status` and `err` hold that failure; the result is the one that all ranks get. */
CZ_API cz_status cz_engine_abort(cz_engine *engine, cz_status status, cz_error *err);

/* The hyperparameters of a group's next update, its factors included. */
typedef struct cz_update_numbers {
    size_t size;
    double learning_rate;
    double weight_decay;
    double beta1;
    double beta2;
    double eps;
} cz_update_numbers;

#define CZ_UPDATE_NUMBERS_INIT                                                                     \
    {                                                                                              \
        .size = sizeof(cz_update_numbers)                                                          \
    }

CZ_API cz_status cz_engine_get_numbers(const cz_engine *engine, size_t group,
                                       cz_update_numbers *out, cz_error *err);
/* Puts the caller's hyperparameters in place of the config's and its schedule's, until they are set
 * again; NULL goes back to those. Checkpoints do not hold them. A step fails if the
 * ranks' differ. */
CZ_API cz_status cz_engine_set_numbers(cz_engine *engine, size_t group,
                                       const cz_update_numbers *numbers, cz_error *err);

/* Moves the config's schedule on by `n_steps`, or back, but not before its start. Call it on all
 * ranks alike, between steps. */
CZ_API void cz_engine_move_schedule(cz_engine *engine, int64_t n_steps);

typedef enum cz_step_outcome {
    CZ_STEP_APPLIED = 0,
    CZ_STEP_OVERFLOW, /* A gradient was not finite: the weights and the schedule stay. */
    CZ_STEP_EMPTY,    /* No rank gave any gradient: likewise. */
} cz_step_outcome;

typedef struct cz_step_result {
    size_t size;
    cz_step_outcome outcome;
    double grad_norm;     /* Over all tensors and ranks, unscaled, before clipping. */
    double clip_factor;   /* What clipping multiplied the gradients by. */
    double learning_rate; /* Of group 0. */
    /* NULL, or what the user should hear: which gradient was not finite, and on which rank; or,
     * once for each, which tensors have never been used. It lasts until the next step. */
    const char *notice;
} cz_step_result;

#define CZ_STEP_RESULT_INIT                                                                        \
    {                                                                                              \
        .size = sizeof(cz_step_result)                                                             \
    }

/* Collective. Clips, updates, and resets the accumulated gradient. `result` may be NULL.
 *
 * From the tenth overflow in a row that no lower loss scale can mend, it gives CZ_ERR_NUMERIC. That
 * does not stop the engine: the step was skipped like the others, and the state can be saved. */
CZ_API cz_status cz_engine_step(cz_engine *engine, cz_step_result *result, cz_error *err);

typedef struct cz_save_options {
    size_t size;
    const char *dir;        /* The run's folder, which all ranks share. Created if missing. */
    const char *tag;        /* NULL: "global_step" and the step count. */
    const char *user_state; /* Optional text, such as the position in the data. */
    const cz_attachment *attachments;
    size_t n_attachments;
    cz_table *buffers; /* Optional tensors that are not parameters. Rank 0's are saved. */
    size_t keep;       /* After the commit, remove all but this many of the run's tags. 0: none. */
    /* Copy the masters and moments, and return while a thread writes. Where the copies of a
     * machine's ranks would not fit in RAM, the save is direct all the same. */
    bool background;
    /* Keep only checksums of the frozen weights: reading or resuming then needs the model that
     * they came from. They are saved all the same once one of them has trained. */
    bool exclude_frozen;
    bool exclude_moments;   /* A third of the size, and good for the weights but not to resume. */
    const char *spared_tag; /* Optional: `keep` neither removes nor counts it. */
} cz_save_options;

#define CZ_SAVE_OPTIONS_INIT                                                                       \
    {                                                                                              \
        .size = sizeof(cz_save_options)                                                            \
    }

/* Collective. The tag appears whole or not at all, and `dir`/latest then names it. It holds the
 * state after the last step: gradients given since are not saved, and stay accumulated. After a
 * failure to write, training may go on. All that the options point to is copied.
 *
 * One save at most is in flight: another save, a load and a change of the frozen set wait for it.
 * If it failed and was not polled, the next save gives that failure instead of saving. Its thread
 * reads frozen weights where they lie, so wait for it before writing to one, and also before
 * destroying the engine, which gives up a save of several ranks. */
CZ_API cz_status cz_engine_save(cz_engine *engine, const cz_save_options *options, cz_error *err);

typedef enum cz_save_state {
    CZ_SAVE_NONE = 0, /* None was begun since the last result. */
    CZ_SAVE_IN_FLIGHT,
    CZ_SAVE_COMMITTED,
    CZ_SAVE_FAILED,
} cz_save_state;

typedef struct cz_save_result {
    size_t size;
    cz_save_state state;
    const char *tag; /* It lasts until the next save. */
    uint64_t n_steps;
    bool in_background;
    double pause_seconds; /* That cz_engine_save() took, once all ranks had called it. */
    double seconds;       /* From then to its end, on rank 0. */
} cz_save_result;

#define CZ_SAVE_RESULT_INIT                                                                        \
    {                                                                                              \
        .size = sizeof(cz_save_result)                                                             \
    }

/* Collective, and ends the pass if a save is in flight; otherwise it does not communicate. Lets
 * that save make progress, as every step does, or with `wait` finishes it. The end of a save is
 * told once, and the status is then the save's, the same on all ranks: if a COMMITTED save gives a
 * failure, only its pruning failed. A failure while it is IN_FLIGHT has stopped the engine. Unless
 * the communicator is broken, all ranks may then call this to commit the save all the same. */
CZ_API cz_status cz_engine_poll_save(cz_engine *engine, bool wait, cz_save_result *result,
                                     cz_error *err);

typedef struct cz_load_options {
    size_t size;
    /* Set one of these two, as in cz_engine_options. With `weights`, all else stays as it is. */
    cz_table *weights;
    cz_ckpt *resume;
    bool partial;       /* A tensor that the source lacks stays as it is, and others are ignored. */
    bool reset_moments; /* Resume with zero moments, and every tensor's updates at 0. */
    bool keep_schedule; /* Resume without moving the schedule. */
    bool with_moments;  /* With `weights`: also take the moments that it has of those that train. */
} cz_load_options;

#define CZ_LOAD_OPTIONS_INIT                                                                       \
    {                                                                                              \
        .size = sizeof(cz_load_options)                                                            \
    }

/* Collective, between steps. Replaces the engine's values in place, and keeps its frozen set. A
 * source that does not fit the model changes nothing, and a failure to read it stops the engine. */
CZ_API cz_status cz_engine_load(cz_engine *engine, const cz_load_options *options, cz_error *err);

/* Opens the engine's weights, at full precision, and its moments as a table, which must be closed
 * before the engine is destroyed. Reads are calls of a pass: for one rank to export the model, the
 * others wait in cz_engine_end_pass(). */
CZ_API cz_status cz_engine_open_table(cz_engine *engine, cz_table **out, cz_error *err);

#endif
