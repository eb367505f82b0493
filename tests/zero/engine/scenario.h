/* A random training run, drawn from a seed: a model's declarations, a config, what is frozen in
 * each step, and which gradients each rank then gives. Gradients are small multiples of 1/8, so
 * that their sums are exact in every type and any order, and the engine can be held to a tight
 * tolerance. */
#ifndef CZ_TESTS_ZERO_ENGINE_SCENARIO_H
#define CZ_TESTS_ZERO_ENGINE_SCENARIO_H

#include "zero/config/settings.h"

#define MAX_TENSORS 12
#define MAX_GROUPS 4
#define MAX_UNITS 5
#define MAX_VISITS (2 * MAX_UNITS)
#define MAX_SCENARIO_RANKS 7
#define N_STEPS 5

typedef struct scenario_tensor {
    char name[16];
    char tied_name[16]; /* Empty if it has none. */
    cz_shape shape;
    size_t numel;
    size_t group;
    size_t unit;
    bool frozen[N_STEPS];  /* In each step. */
    cz_dtype source_dtype; /* It starts as pattern_value() of its index, in this type. */
} scenario_tensor;

typedef struct scenario {
    uint64_t seed;
    scenario_tensor tensors[MAX_TENSORS];
    size_t n_tensors;
    cz_group groups[MAX_GROUPS];
    size_t n_groups;
    size_t n_units;

    cz_dtype dtype;
    bool has_8bit_state;
    size_t n_micro_batches; /* Of each worker in each step. */
    size_t n_workers;       /* Ranks share them out, so the run is the same on any number. */
    double learning_rate;   /* Falls linearly to 0 over N_STEPS + 1 updates. */
    double weight_decay;
    double max_grad_norm;
    bool regular;       /* Every micro-batch visits every unit once, in order, and uses all. */
    double stray_share; /* Of a regular run's micro-batches, which visit at random all the same. */
    /* In this step, if the run has it, this worker's gradients are infinite from this tensor on. */
    size_t overflow_step;
    size_t overflow_worker;
    size_t overflow_tensor;
} scenario;

/* One micro-batch's stay at a unit. */
typedef struct visit {
    uint64_t seed;
    size_t unit;
    bool overflows;
} visit;

scenario draw_scenario(uint64_t seed);

/* Lists a micro-batch's visits. Units may be skipped, repeated or out of order. */
size_t list_visits(const scenario *s, size_t step, size_t worker, size_t micro_batch,
                   visit visits[MAX_VISITS]);
bool visit_uses(const scenario *s, visit v, size_t tensor);
float visit_gradient(const scenario *s, visit v, size_t tensor, size_t index);

typedef struct layout {
    size_t n_ranks;
    int stage;
    cz_offload_device offload_optimizer;
    cz_offload_device offload_param;
    double offload_ratio;
    bool borrows;         /* Whole weights come from the caller's allocator. */
    bool lends_gradients; /* And gives all of them from its own memory. */
    bool sets_phases;
    bool notes_collectives; /* Of the caller's own, at random, so that the ranks' counts differ. */
    size_t max_nbytes;      /* Of a message, and of a read or write. */
    uint64_t pipeline_seed; /* 0: no pipeline. */
    size_t max_retained_nbytes;
} layout;

layout draw_layout(uint64_t seed);

/* Makes a run one in which all ranks mostly repeat the same calls, so that they replay them. */
void make_repetitive(scenario *s, layout *l);

/* A divisor of the ranks. */
size_t n_pipeline_stages(layout l);
/* Puts each unit on one pipeline stage or several, in any order. A visit goes to one of those. */
cz_status place_units(const scenario *s, layout l, cz_params *params, cz_error *err);
size_t stage_of_visit(layout l, visit v);

/* With what is frozen in that step. */
cz_status scenario_params(const scenario *s, size_t step, cz_params **out, cz_error *err);
cz_status scenario_weights(const scenario *s, cz_table **out, cz_error *err);

#endif
