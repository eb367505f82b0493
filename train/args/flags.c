#include "train/args/flags.h"

#include "core/comm/comm.h"
#include "core/numbers.h"

static const char *const devices[] = {
    [CZ_USE_ANY_DEVICE] = "auto", [CZ_USE_CPU] = "cpu", [CZ_USE_CUDA] = "cuda", NULL};
static const char *const dtypes[] = {
    [CZ_FP32] = "fp32", [CZ_BF16] = "bf16", [CZ_FP16] = "fp16", NULL};
static const char *const model_dtypes[] = {[CZ_MODEL_DTYPE_FP32] = "float32",
                                           [CZ_MODEL_DTYPE_BF16] = "bfloat16",
                                           [CZ_MODEL_DTYPE_FP16] = "float16",
                                           [CZ_MODEL_DTYPE_AUTO] = "auto",
                                           NULL};
static const char *const strategies[] = {
    [CZ_STRATEGY_NO] = "no", [CZ_STRATEGY_STEPS] = "steps", [CZ_STRATEGY_EPOCH] = "epoch", NULL};
static const char *const save_strategies[] = {[CZ_STRATEGY_NO] = "no",
                                              [CZ_STRATEGY_STEPS] = "steps",
                                              [CZ_STRATEGY_EPOCH] = "epoch",
                                              [CZ_STRATEGY_BEST] = "best",
                                              NULL};
static const char *const schedules[] = {
    [CZ_SCHEDULE_CONSTANT] = "constant",
    [CZ_SCHEDULE_CONSTANT_WITH_WARMUP] = "constant_with_warmup",
    [CZ_SCHEDULE_LINEAR] = "linear",
    [CZ_SCHEDULE_COSINE] = "cosine",
    [CZ_SCHEDULE_COSINE_WITH_RESTARTS] = "cosine_with_restarts",
    [CZ_SCHEDULE_COSINE_WITH_MIN_LR] = "cosine_with_min_lr",
    [CZ_SCHEDULE_COSINE_WARMUP_WITH_MIN_LR] = "cosine_warmup_with_min_lr",
    [CZ_SCHEDULE_POLYNOMIAL] = "polynomial",
    [CZ_SCHEDULE_INVERSE_SQRT] = "inverse_sqrt",
    [CZ_SCHEDULE_WARMUP_STABLE_DECAY] = "warmup_stable_decay",
    NULL,
};

/* What the Trainer's scripts, TRL and their like call a flag. */
#define ALSO(...) .hidden_aliases = ((const char *const[]){__VA_ARGS__, NULL})

#define UNLISTED .help = NULL

#define WITHOUT_EFFECT(flag) .name = #flag, .type = CZ_FLAG_IGNORED
#define REFUSED(flag, remedy) .name = #flag, .type = CZ_FLAG_REFUSED, .help = (remedy)

/* Every field of TrainingArguments, in transformers 4 and 5, is in this table. */
static const cz_flag flags[] = {
#define HEADING(title) {.name = (title), .type = CZ_FLAG_HEADING},
#define FLAG(field, c_type, initial, ...)                                                          \
    {.name = #field,                                                                               \
     .offset = offsetof(cz_train_options, field),                                                  \
     .given_offset = offsetof(cz_train_options, given.field),                                      \
     __VA_ARGS__},
#include "train/args/flags.def"

    /* Flags of the Trainer and its example scripts that change no result. */
    {WITHOUT_EFFECT(run_name)},
    {WITHOUT_EFFECT(project)},
    {WITHOUT_EFFECT(log_level)},
    {WITHOUT_EFFECT(log_level_replica)},
    {WITHOUT_EFFECT(log_on_each_node)},
    {WITHOUT_EFFECT(logging_nan_inf_filter)},
    {WITHOUT_EFFECT(disable_tqdm)},
    {WITHOUT_EFFECT(skip_memory_metrics)},
    {WITHOUT_EFFECT(include_tokens_per_second)},
    {WITHOUT_EFFECT(include_num_input_tokens_seen)},
    {WITHOUT_EFFECT(debug)},
    {WITHOUT_EFFECT(trackio_space_id)},
    {WITHOUT_EFFECT(trackio_bucket_id)},
    {WITHOUT_EFFECT(trackio_static_space_id)},

    {WITHOUT_EFFECT(local_rank)},
    {WITHOUT_EFFECT(ddp_backend)},
    {WITHOUT_EFFECT(ddp_find_unused_parameters)},
    {WITHOUT_EFFECT(ddp_bucket_cap_mb)},
    {WITHOUT_EFFECT(ddp_broadcast_buffers)},
    {WITHOUT_EFFECT(ddp_static_graph)},
    {WITHOUT_EFFECT(dispatch_batches)},
    {WITHOUT_EFFECT(mp_parameters)},
    {WITHOUT_EFFECT(ray_scope)},
    {WITHOUT_EFFECT(fsdp_config)},
    {WITHOUT_EFFECT(fsdp_min_num_params)},
    {WITHOUT_EFFECT(fsdp_transformer_layer_cls_to_wrap)},
    {WITHOUT_EFFECT(tpu_metrics_debug)},

    {WITHOUT_EFFECT(dataloader_num_workers)},
    {WITHOUT_EFFECT(dataloader_pin_memory)},
    {WITHOUT_EFFECT(dataloader_persistent_workers)},
    {WITHOUT_EFFECT(dataloader_prefetch_factor)},
    {WITHOUT_EFFECT(dataloader_multiprocessing_context)},
    {WITHOUT_EFFECT(dataloader_in_order)},
    {WITHOUT_EFFECT(preprocessing_num_workers)},
    {WITHOUT_EFFECT(dataset_num_proc)},
    {WITHOUT_EFFECT(overwrite_cache)},
    {WITHOUT_EFFECT(remove_unused_columns)},
    {WITHOUT_EFFECT(length_column_name)},
    {WITHOUT_EFFECT(pad_to_max_length)},
    {WITHOUT_EFFECT(use_fast_tokenizer)},

    {WITHOUT_EFFECT(trust_remote_code)},
    {WITHOUT_EFFECT(low_cpu_mem_usage)},
    {WITHOUT_EFFECT(attn_implementation)},
    {WITHOUT_EFFECT(use_flash_attn)},
    {WITHOUT_EFFECT(use_flash)},
    {WITHOUT_EFFECT(tf32)},
    {WITHOUT_EFFECT(torch_compile)},
    {WITHOUT_EFFECT(torch_compile_backend)},
    {WITHOUT_EFFECT(torch_compile_mode)},
    {WITHOUT_EFFECT(torchdynamo)},
    {WITHOUT_EFFECT(jit_mode_eval)},
    {WITHOUT_EFFECT(use_ipex)},
    {WITHOUT_EFFECT(use_liger_kernel)},
    {WITHOUT_EFFECT(liger_kernel_config)},
    {WITHOUT_EFFECT(use_cache)},
    {WITHOUT_EFFECT(torch_empty_cache_steps)},
    {WITHOUT_EFFECT(full_determinism)},
    {WITHOUT_EFFECT(gradient_checkpointing_kwargs)},
    {WITHOUT_EFFECT(activation_checkpointing_kwargs)},
    {WITHOUT_EFFECT(fp16_opt_level)},
    {WITHOUT_EFFECT(fp16_backend)},
    {WITHOUT_EFFECT(half_precision_backend)},

    {WITHOUT_EFFECT(eval_accumulation_steps)},
    {WITHOUT_EFFECT(eval_do_concat_batches)},
    {WITHOUT_EFFECT(eval_use_gather_object)},
    {WITHOUT_EFFECT(batch_eval_metrics)},
    {WITHOUT_EFFECT(include_for_metrics)},
    {WITHOUT_EFFECT(include_inputs_for_metrics)},
    {WITHOUT_EFFECT(prediction_loss_only)},
    {WITHOUT_EFFECT(use_legacy_prediction_loop)},

    {WITHOUT_EFFECT(save_safetensors)},
    {WITHOUT_EFFECT(enable_jit_checkpoint)},
    {WITHOUT_EFFECT(restore_callback_states_from_checkpoint)},
    {WITHOUT_EFFECT(hub_token)},
    {WITHOUT_EFFECT(hub_private_repo)},
    {WITHOUT_EFFECT(hub_model_id)},
    {WITHOUT_EFFECT(hub_strategy)},
    {WITHOUT_EFFECT(hub_always_push)},
    {WITHOUT_EFFECT(hub_revision)},
    {WITHOUT_EFFECT(push_to_hub_model_id)},
    {WITHOUT_EFFECT(push_to_hub_organization)},
    {WITHOUT_EFFECT(push_to_hub_token)},

    /* Flags that would change the result, and so cannot be ignored. */
    {REFUSED(config_file, "give --deepspeed a JSON config; " CZ_ACCELERATE_HINT)},
    {REFUSED(cache_dir, "set HF_HOME instead")},
    {REFUSED(data_seed, "use --seed")},
    {REFUSED(group_by_length, "no compute goes to padding, so rows need no grouping; remove it")},
    {REFUSED(train_sampling_strategy,
             "rows come in random order, or with --shuffle false in the file's"),
     .off = "random"},
    {REFUSED(label_smoothing_factor, "remove it to get the plain cross-entropy")},
    {REFUSED(neftune_noise_alpha, "remove it to train without noise on the embeddings")},
    {REFUSED(auto_find_batch_size, "zero_plan tells beforehand which batch fits")},
    {REFUSED(eval_delay, "evaluate less often with --eval_steps")},
    {REFUSED(optim_args, "AdamW's settings are the --adam_ flags")},
    {REFUSED(optim_target_modules,
             "choose what trains with --train_only or --lora_target_modules")},
    {REFUSED(adafactor, "the optimizer is AdamW")},
    {REFUSED(past_index, "no supported model keeps a memory; remove it"), .off = "-1"},
    {REFUSED(label_names, "name the column to learn with --label_column"), .off = "labels"},
    {REFUSED(save_on_each_node, "remove it, and save to a folder that all ranks share")},
    {REFUSED(push_to_hub, "upload the output folder afterwards")},
    {REFUSED(fsdp, "use --zero_stage 3")},
    {REFUSED(parallelism_config, "use --zero_stage 3")},
    {REFUSED(tpu_num_cores, "train on CPUs or NVIDIA GPUs")},
    {REFUSED(use_mps_device, "train on CPUs or NVIDIA GPUs")},
    {REFUSED(use_peft_lora, "give --lora_r, or --use_peft for TRL's defaults")},
    {REFUSED(use_dora, "remove it to train plain LoRA adapters")},
    {REFUSED(load_in_4bit, "weights are not quantized; save memory with --bf16 and --zero_stage 3"),
     ALSO("load_in_8bit", "use_4bit_quantization", "use_8bit_quantization")},
};

const cz_command cz_train_command = {
    .name = "zero_train",
    .usage = "--model_name_or_path MODEL --train_file FILE --output_dir DIR [flags]",
    .summary = "Fine-tunes a language model, classifier or sentence encoder under ZeRO. Flags and "
               "defaults are the Hugging Face "
               "Trainer's. Those of its flags that change no result, such as --run_name, are "
               "accepted without effect.",
    .examples =
        "  Two ranks in stage 3, with the embedding frozen:\n"
        "    zero_train --nproc 2 --deepspeed configs/stage3.json --bf16 --output_dir out \\\n"
        "        --model_name_or_path distilbert/distilgpt2 --train_file notes.txt \\\n"
        "        --freeze 'transformer.wte.*'\n"
        "  Only the biases, continuing from the last checkpoint if there is one:\n"
        "    zero_train --model_name_or_path my-model --train_file notes.txt --output_dir out \\\n"
        "        --train_only '*.bias' --save_steps 100 --resume_from_checkpoint auto\n"
        "  Evaluation alone:\n"
        "    zero_train --model_name_or_path out --validation_file unseen.txt --output_dir "
        "scores\n",
    .flags = flags,
    .n_flags = CZ_LENGTH(flags),
};

cz_train_options cz_train_options_default(void)
{
    return (cz_train_options){
#define FLAG(name, c_type, initial, ...) .name = (initial),
#include "train/args/flags.def"
    };
}
