#include "zero/config/keys.h"

#include <assert.h>
#include <float.h>
#include <string.h>

#include "core/numbers.h"
#include "core/text.h"
#include "optim/schedule.h"
#include "zero/config/settings.h"

static const cz_bounds not_negative = {0, FLT_MAX, false, "a number from 0 to 3.4e38"};
static const cz_bounds positive = {FLT_MIN, FLT_MAX, false, "a number from 1.2e-38 to 3.4e38"};
static const cz_bounds fraction = {0, 1, false, "a number from 0 to 1"};
static const cz_bounds beta = {0, 1 - DBL_EPSILON / 2, false,
                               "a list of two numbers from 0 to below 1"};
static const cz_bounds momentum = {0, 1 - DBL_EPSILON / 2, false, "a number from 0 to below 1"};
static const cz_bounds batch = {1, 1e9, true, "a whole number from 1 to 1e9"};
static const cz_bounds from_0 = {0, 1e15, true, "a whole number from 0 to 1e15"};
static const cz_bounds from_1 = {1, 1e15, true, "a whole number from 1 to 1e15"};
static const cz_bounds power = {0, 127, true, "a whole number from 0 to 127"};
static const cz_bounds stage = {0, 3, true, "0, 1, 2 or 3"};

static const cz_choice optimizers[] = {
    {"AdamW", CZ_OPTIMIZER_ADAMW}, {"Adam", CZ_OPTIMIZER_ADAM}, {0}};
static const cz_choice schedules[] = {
    {"WarmupLR", CZ_SCHEDULE_WARMUP_LR},
    {"WarmupDecayLR", CZ_SCHEDULE_WARMUP_DECAY_LR},
    {"WarmupCosineLR", CZ_SCHEDULE_WARMUP_COSINE_LR},
    {"OneCycle", CZ_SCHEDULE_ONE_CYCLE},
    {"LRRangeTest", CZ_SCHEDULE_RANGE_TEST},
    {"linear", CZ_SCHEDULE_LINEAR},
    {"cosine", CZ_SCHEDULE_COSINE},
    {"cosine_with_restarts", CZ_SCHEDULE_COSINE_WITH_RESTARTS},
    {"cosine_with_min_lr", CZ_SCHEDULE_COSINE_WITH_MIN_LR},
    {"cosine_warmup_with_min_lr", CZ_SCHEDULE_COSINE_WARMUP_WITH_MIN_LR},
    {"polynomial", CZ_SCHEDULE_POLYNOMIAL},
    {"inverse_sqrt", CZ_SCHEDULE_INVERSE_SQRT},
    {"warmup_stable_decay", CZ_SCHEDULE_WARMUP_STABLE_DECAY},
    {"constant", CZ_SCHEDULE_CONSTANT},
    {"constant_with_warmup", CZ_SCHEDULE_CONSTANT_WITH_WARMUP},
    {0},
};
static const cz_choice warmups[] = {
    {"log", CZ_CURVE_LOG},
    {"linear", CZ_CURVE_LINEAR},
    {"cosine", CZ_CURVE_COSINE},
    {"1-sqrt", CZ_CURVE_SQRT},
    {0},
};
static const cz_choice decays[] = {
    {"linear", CZ_CURVE_LINEAR}, {"cosine", CZ_CURVE_COSINE}, {"1-sqrt", CZ_CURVE_SQRT}, {0}};
static const cz_choice devices[] = {
    {"none", CZ_OFFLOAD_NONE}, {"cpu", CZ_OFFLOAD_CPU}, {"nvme", CZ_OFFLOAD_NVME}, {0}};
static const cz_choice states[] = {{"fp32", false}, {"8bit", true}, {0}};
static const cz_choice dtypes[] = {
    {"fp32", CZ_FP32},
    {"float32", CZ_FP32},
    {"float", CZ_FP32},
    {"torch.float32", CZ_FP32},
    {"bf16", CZ_BF16},
    {"bfloat16", CZ_BF16},
    {"bfp16", CZ_BF16},
    {"torch.bfloat16", CZ_BF16},
    {"fp16", CZ_FP16},
    {"float16", CZ_FP16},
    {"half", CZ_FP16},
    {"torch.float16", CZ_FP16},
    {0},
};

static const char use_adamw[] = "use \"AdamW\" or \"Adam\"";
static const char of_lamb[] = "remove it: it belongs to Lamb, and czero has AdamW and Adam";
static const char of_one_bit[] =
    "remove it: it belongs to OneBitAdam, and czero has AdamW and Adam";
static const char no_16_bit_state[] =
    "remove it, and to save memory set czero.optimizer_state to \"8bit\"";
static const char use_precision[] =
    "remove it, and choose the type with bf16.enabled or fp16.enabled";
static const char no_zero_plus[] = "remove it to get plain ZeRO, without ZeRO++";
static const char no_mics[] = "remove it to get plain ZeRO, without MiCS";
static const char use_offload[] = "remove it to get plain offload_optimizer";
static const char use_stage_3[] = "remove it, and use stage 3 to split the model over the ranks";
static const char compress_later[] = "remove it, and compress the model after training";
static const char prepare_data[] = "remove it, and choose and order the rows beforehand";

#define ADAM "optimizer.params."
#define SCHEDULE "scheduler.params."
#define ZERO "zero_optimization."

/* A key with nothing but a path is a hint. */
const cz_key cz_keys[] = {
    /* Batches and gradients */
    {"train_batch_size", CZ_RULE_NUMBER, .id = CZ_KEY_TOTAL_BATCH, .range = &batch},
    {"train_micro_batch_size_per_gpu", CZ_RULE_NUMBER, .id = CZ_KEY_MICRO_BATCH, .range = &batch},
    {"gradient_accumulation_steps", CZ_RULE_NUMBER, .id = CZ_KEY_ACCUMULATION, .range = &batch,
     .fallback = 1},
    {"gradient_clipping", CZ_RULE_NUMBER, .id = CZ_KEY_CLIPPING, .range = &not_negative,
     .fallback = 1},
    {"dataloader_drop_last", CZ_RULE_BOOLEAN, .id = CZ_KEY_DROP_LAST, .auto_is_fallback = true},
    {"gradient_allreduce_op", CZ_RULE_FIXED, .usual = "mean",
     .remedy = "remove it, and scale the loss to get a sum"},
    {"managed_gradient_accumulation", CZ_RULE_FIXED, .usual = "true",
     .remedy = "remove it, and set gradient_accumulation_steps"},
    {"sparse_gradients", CZ_RULE_FEATURE,
     .remedy = "remove it: dense gradients give the same result"},
    {.path = "prescale_gradients"},
    {.path = "gradient_predivide_factor"},

    /* The optimizer */
    {"optimizer", CZ_RULE_BLOCK, .id = CZ_KEY_OPTIMIZER},
    {"optimizer.type", CZ_RULE_CHOICE, .id = CZ_KEY_OPTIMIZER_TYPE, .choices = optimizers,
     .remedy = use_adamw, .auto_is_fallback = true},
    {.path = "optimizer.legacy_fusion"},
    {"optimizer.params", .kind = CZ_RULE_BLOCK},
    {ADAM "lr", CZ_RULE_NUMBER, .id = CZ_KEY_LR, .range = &not_negative, .fallback = 1e-3},
    {ADAM "betas", CZ_RULE_PAIR, .id = CZ_KEY_BETAS, .range = &beta},
    {ADAM "eps", CZ_RULE_NUMBER, .id = CZ_KEY_EPS, .range = &positive, .fallback = 1e-8},
    {ADAM "weight_decay", CZ_RULE_NUMBER, .id = CZ_KEY_WEIGHT_DECAY, .range = &not_negative},
    {ADAM "bias_correction", CZ_RULE_BOOLEAN, .id = CZ_KEY_BIAS_CORRECTION, .fallback = true},
    {ADAM "adam_w_mode", CZ_RULE_BOOLEAN, .id = CZ_KEY_ADAM_W_MODE, .fallback = true},
    {ADAM "torch_adam", CZ_RULE_BOOLEAN, .id = CZ_KEY_TORCH_ADAM},
    {ADAM "amsgrad", CZ_RULE_FEATURE, .remedy = "remove it to get plain Adam"},
    {ADAM "max_grad_norm", CZ_RULE_FEATURE, .remedy = "use the top-level gradient_clipping"},
    {ADAM "max_coeff", CZ_RULE_FEATURE, .remedy = of_lamb},
    {ADAM "min_coeff", CZ_RULE_FEATURE, .remedy = of_lamb},
    {ADAM "freeze_step", CZ_RULE_FEATURE, .remedy = of_one_bit},
    {ADAM "cuda_aware", CZ_RULE_FEATURE, .remedy = of_one_bit},
    {ADAM "comm_backend_name", CZ_RULE_FEATURE, .remedy = of_one_bit},
    {.path = ADAM "fused"},
    {.path = ADAM "foreach"},

    /* The schedule */
    {"scheduler", .kind = CZ_RULE_BLOCK},
    {"scheduler.type", CZ_RULE_CHOICE, .id = CZ_KEY_SCHEDULER_TYPE, .choices = schedules,
     .remedy = "use WarmupLR, WarmupDecayLR, WarmupCosineLR, OneCycle, LRRangeTest, or a schedule "
               "of the Trainer's that follows no metric, such as linear or cosine"},
    {"scheduler.params", .kind = CZ_RULE_BLOCK},
    {SCHEDULE "total_num_steps", CZ_RULE_NUMBER, .id = CZ_KEY_TOTAL_STEPS, .range = &from_1},
    {SCHEDULE "warmup_num_steps", CZ_RULE_NUMBER, .id = CZ_KEY_WARMUP_STEPS, .range = &from_0},
    {SCHEDULE "warmup_type", CZ_RULE_CHOICE, .id = CZ_KEY_WARMUP_TYPE, .choices = warmups},
    {SCHEDULE "warmup_min_lr", CZ_RULE_RATE, .id = CZ_KEY_WARMUP_MIN_LR, .range = &not_negative,
     .auto_is_fallback = true},
    {SCHEDULE "warmup_max_lr", CZ_RULE_RATE, .id = CZ_KEY_WARMUP_MAX_LR, .range = &not_negative,
     .fallback = 1e-3},
    {SCHEDULE "warmup_min_ratio", CZ_RULE_NUMBER, .id = CZ_KEY_WARMUP_MIN_RATIO,
     .range = &fraction},
    {SCHEDULE "cos_min_ratio", CZ_RULE_NUMBER, .id = CZ_KEY_COS_MIN_RATIO, .range = &fraction,
     .fallback = 1e-4},
    {SCHEDULE "cycle_min_lr", CZ_RULE_RATE, .id = CZ_KEY_CYCLE_MIN_LR, .range = &not_negative},
    {SCHEDULE "cycle_max_lr", CZ_RULE_RATE, .id = CZ_KEY_CYCLE_MAX_LR, .range = &not_negative},
    {SCHEDULE "cycle_first_step_size", CZ_RULE_NUMBER, .id = CZ_KEY_CYCLE_RISE_STEPS,
     .range = &from_1, .fallback = 2000},
    {SCHEDULE "cycle_second_step_size", CZ_RULE_NUMBER, .id = CZ_KEY_CYCLE_FALL_STEPS,
     .range = &from_0},
    {SCHEDULE "cycle_first_stair_count", CZ_RULE_NUMBER, .id = CZ_KEY_CYCLE_RISE_STAIRS,
     .range = &from_0},
    {SCHEDULE "cycle_second_stair_count", CZ_RULE_NUMBER, .id = CZ_KEY_CYCLE_FALL_STAIRS,
     .range = &from_0},
    {SCHEDULE "decay_step_size", CZ_RULE_NUMBER, .id = CZ_KEY_CYCLE_DECAY_STEPS, .range = &from_0},
    {SCHEDULE "decay_lr_rate", CZ_RULE_NUMBER, .id = CZ_KEY_CYCLE_RATE_DECAY,
     .range = &not_negative},
    {SCHEDULE "cycle_momentum", CZ_RULE_BOOLEAN, .id = CZ_KEY_CYCLE_MOMENTUM, .fallback = true},
    {SCHEDULE "cycle_min_mom", CZ_RULE_SHARED, .id = CZ_KEY_CYCLE_MIN_MOM, .range = &momentum,
     .fallback = 0.8},
    {SCHEDULE "cycle_max_mom", CZ_RULE_SHARED, .id = CZ_KEY_CYCLE_MAX_MOM, .range = &momentum,
     .fallback = 0.9},
    {SCHEDULE "decay_mom_rate", CZ_RULE_NUMBER, .id = CZ_KEY_CYCLE_MOM_GROWTH,
     .range = &not_negative},
    {SCHEDULE "lr_range_test_min_lr", CZ_RULE_RATE, .id = CZ_KEY_RANGE_MIN_LR,
     .range = &not_negative, .fallback = 1e-3},
    {SCHEDULE "lr_range_test_step_size", CZ_RULE_NUMBER, .id = CZ_KEY_RANGE_STEPS, .range = &from_1,
     .fallback = 2000},
    {SCHEDULE "lr_range_test_step_rate", CZ_RULE_NUMBER, .id = CZ_KEY_RANGE_GROWTH,
     .range = &not_negative, .fallback = 1},
    {SCHEDULE "lr_range_test_staircase", CZ_RULE_BOOLEAN, .id = CZ_KEY_RANGE_STAIRCASE},
    {SCHEDULE "num_cycles", CZ_RULE_NUMBER, .id = CZ_KEY_NUM_CYCLES, .range = &not_negative,
     .fallback = 0.5},
    {SCHEDULE "min_lr", CZ_RULE_NUMBER, .id = CZ_KEY_MIN_LR, .range = &not_negative},
    {SCHEDULE "min_lr_rate", CZ_RULE_NUMBER, .id = CZ_KEY_MIN_LR_RATE, .range = &fraction},
    {SCHEDULE "warmup_lr_rate", CZ_RULE_NUMBER, .id = CZ_KEY_WARMUP_LR_RATE, .range = &fraction},
    {SCHEDULE "lr_end", CZ_RULE_NUMBER, .id = CZ_KEY_LR_END, .range = &not_negative,
     .fallback = 1e-7},
    {SCHEDULE "power", CZ_RULE_NUMBER, .id = CZ_KEY_POWER, .range = &not_negative, .fallback = 1},
    {SCHEDULE "timescale", CZ_RULE_NUMBER, .id = CZ_KEY_TIMESCALE, .range = &from_1},
    {SCHEDULE "num_decay_steps", CZ_RULE_NUMBER, .id = CZ_KEY_DECAY_STEPS, .range = &from_0},
    {SCHEDULE "num_stable_steps", CZ_RULE_NUMBER, .id = CZ_KEY_STABLE_STEPS, .range = &from_0},
    {SCHEDULE "decay_type", CZ_RULE_CHOICE, .id = CZ_KEY_DECAY_TYPE, .choices = decays,
     .fallback = CZ_CURVE_COSINE},
    {SCHEDULE "min_lr_ratio", CZ_RULE_NUMBER, .id = CZ_KEY_MIN_LR_RATIO, .range = &fraction},
    {SCHEDULE "last_batch_iteration", CZ_RULE_FIXED, .usual = "-1",
     .remedy = "remove it, and resume from a checkpoint to continue a schedule"},

    /* Precision */
    {"fp16", .kind = CZ_RULE_BLOCK},
    {"fp16.enabled", CZ_RULE_BOOLEAN, .id = CZ_KEY_FP16, .auto_is_fallback = true},
    {"fp16.loss_scale", CZ_RULE_NUMBER, .id = CZ_KEY_LOSS_SCALE, .range = &not_negative,
     .auto_is_fallback = true},
    {"fp16.initial_scale_power", CZ_RULE_NUMBER, .id = CZ_KEY_INITIAL_SCALE_POWER, .range = &power,
     .fallback = 16, .auto_is_fallback = true},
    {"fp16.loss_scale_window", CZ_RULE_NUMBER, .id = CZ_KEY_LOSS_SCALE_WINDOW, .range = &from_1,
     .fallback = 1000, .auto_is_fallback = true},
    {"fp16.hysteresis", CZ_RULE_NUMBER, .id = CZ_KEY_HYSTERESIS, .range = &from_0, .fallback = 2,
     .auto_is_fallback = true},
    {"fp16.consecutive_hysteresis", CZ_RULE_BOOLEAN, .id = CZ_KEY_CONSECUTIVE_HYSTERESIS,
     .auto_is_fallback = true},
    {"fp16.min_loss_scale", CZ_RULE_NUMBER, .id = CZ_KEY_MIN_LOSS_SCALE, .range = &not_negative,
     .fallback = 1, .auto_is_fallback = true},
    {"fp16.fp16_master_weights_and_grads", CZ_RULE_FEATURE, .remedy = no_16_bit_state},
    {.path = "fp16.auto_cast"},
    {"bf16", .kind = CZ_RULE_BLOCK},
    {"bf16.enabled", CZ_RULE_BOOLEAN, .id = CZ_KEY_BF16, .auto_is_fallback = true},
    {"bf16.check_grad_overflow", CZ_RULE_BOOLEAN, .id = CZ_KEY_CHECK_OVERFLOW, .fallback = true,
     .auto_is_fallback = true},
    {"bf16.bf16_master_weights_and_grads", CZ_RULE_FEATURE, .remedy = no_16_bit_state},
    {"bf16.bf16_optimizer_states", CZ_RULE_FEATURE, .remedy = no_16_bit_state},
    {.path = "bf16.immediate_grad_update"},
    {"data_types", .kind = CZ_RULE_BLOCK},
    {"data_types.grad_accum_dtype", CZ_RULE_CHOICE, .id = CZ_KEY_SUM_DTYPE, .choices = dtypes,
     .auto_is_fallback = true},
    {"data_types.param_dtype", CZ_RULE_FEATURE, .remedy = use_precision},
    {"data_types.buffer_dtype", CZ_RULE_FEATURE, .remedy = use_precision},
    {"data_types.keep_in_fp32_modules", CZ_RULE_FEATURE, .remedy = use_precision},
    {"communication_data_type", CZ_RULE_CHOICE, .id = CZ_KEY_COMM_DTYPE, .choices = dtypes,
     .auto_is_fallback = true},
    {"amp", CZ_RULE_SWITCHED, .remedy = use_precision},
    {"torch_autocast", CZ_RULE_SWITCHED, .remedy = use_precision},

    /* ZeRO */
    {"zero_optimization", .kind = CZ_RULE_BLOCK},
    {ZERO "stage", CZ_RULE_NUMBER, .id = CZ_KEY_STAGE, .range = &stage, .auto_is_fallback = true},
    {ZERO "ignore_unused_parameters", CZ_RULE_BOOLEAN, .id = CZ_KEY_IGNORE_UNUSED, .fallback = true,
     .auto_is_fallback = true},
    {ZERO "load_from_fp32_weights", CZ_RULE_BOOLEAN, .id = CZ_KEY_LOAD_FROM_FP32, .fallback = true,
     .auto_is_fallback = true},
    {ZERO "zero_quantized_weights", CZ_RULE_FEATURE, .remedy = no_zero_plus},
    {ZERO "zero_quantized_gradients", CZ_RULE_FEATURE, .remedy = no_zero_plus},
    {ZERO "zero_quantized_nontrainable_weights", CZ_RULE_FEATURE, .remedy = no_zero_plus},
    {ZERO "zeropp_loco_param", CZ_RULE_FEATURE, .remedy = no_zero_plus},
    {ZERO "zero_hpz_partition_size", CZ_RULE_SIZE, .remedy = no_zero_plus},
    {ZERO "mics_shard_size", CZ_RULE_SIZE, .remedy = no_mics},
    {ZERO "mics_hierarchical_params_gather", CZ_RULE_FEATURE, .remedy = no_mics},
    {ZERO "legacy_stage1", CZ_RULE_FEATURE, .remedy = "remove it to get the present stage 1"},
    {ZERO "stage3_gather_16bit_weights_on_model_save", CZ_RULE_BOOLEAN, .id = CZ_KEY_GATHER_ON_SAVE,
     .other_name = "gather_16bit_weights_on_model_save", .auto_is_fallback = true},
    {ZERO "stage3_gather_fp16_weights_on_model_save", CZ_RULE_BOOLEAN, .id = CZ_KEY_GATHER_ON_SAVE},
    {.path = ZERO "stage3_prefetch_bucket_size", .other_name = "prefetch_bucket_size"},
    {.path = ZERO "stage3_param_persistence_threshold",
     .other_name = "param_persistence_threshold"},
    {.path = ZERO "stage3_param_persitence_threshold"},
    {.path = ZERO "stage3_model_persistence_threshold",
     .other_name = "model_persistence_threshold"},
    {ZERO "stage3_max_live_parameters", CZ_RULE_NUMBER, .id = CZ_KEY_MAX_LIVE,
     .range = &not_negative, .other_name = "max_live_parameters", .auto_is_fallback = true},
    {ZERO "stage3_max_reuse_distance", CZ_RULE_NUMBER, .id = CZ_KEY_MAX_REUSE,
     .range = &not_negative, .other_name = "max_reuse_distance", .auto_is_fallback = true},
    {.path = ZERO "stage3_module_granularity_threshold",
     .other_name = "module_granularity_threshold"},
    {.path = ZERO "stage3_use_all_reduce_for_fetch_params",
     .other_name = "use_all_reduce_for_fetch_params"},
    {.path = ZERO "stage3_allgather_sequential", .other_name = "allgather_sequential"},
    {.path = ZERO "reduce_bucket_size"},
    {.path = ZERO "allgather_bucket_size"},
    {.path = ZERO "sub_group_size"},
    {.path = ZERO "overlap_comm"},
    {.path = ZERO "contiguous_gradients"},
    {.path = ZERO "reduce_scatter"},
    {.path = ZERO "allgather_partitions"},
    {.path = ZERO "use_multi_rank_bucket_allreduce"},
    {.path = ZERO "memory_efficient_linear"},
    {.path = ZERO "round_robin_gradients"},
    {.path = ZERO "elastic_checkpoint"},
    {.path = ZERO "leaf_module"},
    {.path = ZERO "compute_grad_norm"},
    {.path = ZERO "retain_gpu_grad_partition_until_step"},
    {.path = ZERO "parameter_alignment"},
    {.path = ZERO "pipeline_loading_checkpoint"},
    {.path = ZERO "override_module_apply"},
    {.path = ZERO "log_trace_cache_warnings"},
    {.path = ZERO "enable_sanity_checks"},
    {.path = ZERO "save_muon_momentum_buffer_in_memory"},

    /* Offload */
    {ZERO "offload_optimizer", .kind = CZ_RULE_BLOCK},
    {ZERO "offload_optimizer.device", CZ_RULE_CHOICE, .id = CZ_KEY_OFFLOAD_OPTIMIZER,
     .choices = devices, .auto_is_fallback = true},
    {ZERO "offload_optimizer.nvme_path", CZ_RULE_PATH, .id = CZ_KEY_OPTIMIZER_NVME_PATH,
     .auto_is_fallback = true},
    {ZERO "offload_optimizer.ratio", CZ_RULE_NUMBER, .id = CZ_KEY_OFFLOAD_RATIO, .range = &fraction,
     .fallback = 1},
    {ZERO "offload_optimizer.super_offload", CZ_RULE_FEATURE, .remedy = use_offload},
    {.path = ZERO "offload_optimizer.pin_memory"},
    {.path = ZERO "offload_optimizer.buffer_count"},
    {.path = ZERO "offload_optimizer.buffer_size"},
    {.path = ZERO "offload_optimizer.max_in_cpu"},
    {.path = ZERO "offload_optimizer.pipeline_read"},
    {.path = ZERO "offload_optimizer.pipeline_write"},
    {.path = ZERO "offload_optimizer.fast_init"},
    {.path = ZERO "offload_optimizer.cpuadam_cores_perc"},
    {ZERO "offload_param", .kind = CZ_RULE_BLOCK},
    {ZERO "offload_param.device", CZ_RULE_CHOICE, .id = CZ_KEY_OFFLOAD_PARAM, .choices = devices,
     .auto_is_fallback = true},
    {ZERO "offload_param.nvme_path", CZ_RULE_PATH, .id = CZ_KEY_PARAM_NVME_PATH,
     .auto_is_fallback = true},
    {.path = ZERO "offload_param.pin_memory"},
    {.path = ZERO "offload_param.buffer_count"},
    {.path = ZERO "offload_param.buffer_size"},
    {.path = ZERO "offload_param.max_in_cpu"},
    {.path = ZERO "offload_param.pipeline_read"},
    {.path = ZERO "offload_param.pipeline_write"},
    {.path = ZERO "offload_param.fast_init"},
    {ZERO "cpu_offload", CZ_RULE_BOOLEAN, .id = CZ_KEY_OFFLOAD_OPTIMIZER},
    {ZERO "cpu_offload_param", CZ_RULE_BOOLEAN, .id = CZ_KEY_OFFLOAD_PARAM,
     .other_name = "cpu_offload_params"},
    {.path = ZERO "cpu_offload_use_pin_memory"},
    {ZERO "zenflow", CZ_RULE_FEATURE, .remedy = use_offload},
    {ZERO "reflow", CZ_RULE_FEATURE, .remedy = use_offload},
    {.path = "aio"}, /* It tunes libaio's queues. The engine sizes its own. */

    /* What DeepSpeed has no key for. It skips the block. */
    {"czero", .kind = CZ_RULE_BLOCK},
    {"czero.decay_biases_and_norms", CZ_RULE_BOOLEAN, .id = CZ_KEY_DECAY_ALL,
     .auto_is_fallback = true},
    {"czero.optimizer_state", CZ_RULE_CHOICE, .id = CZ_KEY_8BIT_STATE, .choices = states,
     .auto_is_fallback = true},
    {"czero.overlap_update", CZ_RULE_BOOLEAN, .id = CZ_KEY_OVERLAP_UPDATE, .fallback = true,
     .auto_is_fallback = true},

    /* Other features */
    {"tensor_parallel", .kind = CZ_RULE_OPEN_BLOCK},
    {"tensor_parallel.autotp_size", CZ_RULE_SIZE, .remedy = use_stage_3},
    {"sequence_parallel_size", CZ_RULE_SIZE,
     .remedy = "remove it, and use shorter rows or gradient checkpointing"},
    {"expert_parallel", CZ_RULE_FEATURE, .remedy = use_stage_3},
    {"pipeline", CZ_RULE_FEATURE, .remedy = "remove it, and give zero_train --pipeline_stages"},
    {"sparse_attention", CZ_RULE_FEATURE, .remedy = "remove it to get full attention"},
    {"compression_training", CZ_RULE_SWITCHED, .remedy = compress_later},
    {"quantize_training", CZ_RULE_SWITCHED, .remedy = compress_later},
    {"weight_quantization", CZ_RULE_FEATURE, .remedy = compress_later},
    {"curriculum_learning", CZ_RULE_SWITCHED, .remedy = prepare_data},
    {"data_efficiency", CZ_RULE_SWITCHED, .remedy = prepare_data},
    {"progressive_layer_drop", CZ_RULE_SWITCHED,
     .remedy = "remove it to train every layer in every step"},
    {"eigenvalue", CZ_RULE_SWITCHED,
     .remedy = "remove it: it serves quantization, which czero lacks"},
    {"elasticity", CZ_RULE_SWITCHED,
     .remedy = "remove it: a checkpoint resumes on any number of ranks"},
    {"autotuning", CZ_RULE_SWITCHED, .remedy = "remove it, and set the stage and the batch sizes"},
    {"hybrid_engine", CZ_RULE_SWITCHED,
     .remedy = "remove it, and generate text from the trained model"},
    {"compile", .kind = CZ_RULE_OPEN_BLOCK},
    {"compile.deepcompile", CZ_RULE_FEATURE, .remedy = "remove it: czero needs no compiler pass"},
    {"checkpoint", .kind = CZ_RULE_OPEN_BLOCK},
    {"checkpoint.use_node_local_storage", CZ_RULE_FEATURE,
     .remedy = "remove it, and save to a folder that all ranks share"},
    {.path = "checkpoint.tag_validation"},
    {.path = "checkpoint.load_universal"},
    {.path = "checkpoint.parallel_write"},

    /* Logging, and switches for DeepSpeed's own limits */
    {.path = "steps_per_print"},
    {.path = "wall_clock_breakdown"},
    {.path = "memory_breakdown"},
    {.path = "dump_state"},
    {.path = "log_level"},
    {.path = "tensorboard"},
    {.path = "wandb"},
    {.path = "csv_monitor"},
    {.path = "comet"},
    {.path = "comms_logger"},
    {.path = "flops_profiler"},
    {.path = "zero_allow_untested_optimizer"},
    {.path = "zero_force_ds_cpu_optimizer"},
    {.path = "disable_allgather"},
    {.path = "allgather_size"},
    {.path = "activation_checkpointing"},
};

const size_t cz_n_keys = CZ_LENGTH(cz_keys);
static_assert(CZ_LENGTH(cz_keys) <= CZ_MAX_KEYS, "raise CZ_MAX_KEYS");

const cz_key *cz_key_of(cz_key_id id)
{
    size_t i = 0;
    while (i + 1 < cz_n_keys && cz_keys[i].id != id)
        i++;
    assert(cz_keys[i].id == id);
    return &cz_keys[i];
}

static const char *last_part(const char *path)
{
    const char *dot = strrchr(path, '.');
    return dot ? dot + 1 : path;
}

static bool is_in_block(const cz_key *key, const char *block)
{
    const char *dot = strrchr(key->path, '.');
    const size_t length = dot ? (size_t)(dot - key->path) : 0;
    return length == strlen(block) && memcmp(key->path, block, length) == 0;
}

static bool is_called(const cz_key *key, const char *name)
{
    return strcmp(last_part(key->path), name) == 0 ||
           (key->other_name && strcmp(key->other_name, name) == 0);
}

const cz_key *cz_key_find(const char *block, const char *name)
{
    for (size_t i = 0; i < cz_n_keys; i++) {
        if (is_in_block(&cz_keys[i], block) && is_called(&cz_keys[i], name))
            return &cz_keys[i];
    }
    return NULL;
}

const cz_key *cz_key_nearest(const char *block, const char *name)
{
    cz_nearest nearest = {.word = name};
    const cz_key *misplaced = NULL;
    for (size_t i = 0; i < cz_n_keys; i++) {
        const cz_key *key = &cz_keys[i];
        if (is_in_block(key, block)) {
            cz_nearest_offer(&nearest, last_part(key->path));
            if (key->other_name)
                cz_nearest_offer(&nearest, key->other_name);
        } else if (!misplaced && (is_called(key, name) || strcmp(key->path, name) == 0)) {
            misplaced = key;
        }
    }
    if (misplaced)
        return misplaced;
    return nearest.best ? cz_key_find(block, nearest.best) : NULL;
}

const char *cz_choice_name(cz_key_id id, int value)
{
    const cz_choice *choice = cz_key_of(id)->choices;
    while (choice->name && choice->value != value)
        choice++;
    assert(choice->name);
    return choice->name;
}
