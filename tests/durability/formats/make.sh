#!/usr/bin/env bash
# Makes the kept checkpoints of a new format version. Those of earlier versions never change.
# Usage: tests/durability/formats/make.sh BUILD VERSION
set -euo pipefail
bin=$(realpath "$1")/bin
rows=$(realpath "$(dirname "$0")/../../e2e/reference/gpt2-plain/train.jsonl")
cd "$(dirname "$0")"
mkdir "$2"
cd "$2"
export CUDA_VISIBLE_DEVICES=

head -n 12 "$rows" >train.jsonl
echo '{"model_type": "gpt2", "vocab_size": 53, "n_positions": 24, "n_embd": 8, "n_head": 2,
       "n_layer": 1}' >config.json
"$bin/zero_train" --config_name config.json --train_file train.jsonl --output_dir base \
    --max_steps 1 --save_strategy no
rm config.json base/metrics.jsonl base/resolved_config.json base/training.svg

# Keeps step 2 of a run of 4 steps, the weights that the run held then, and its whole log.
# test_formats.c has the same flags.
keep() {
    local name=$1
    local train=("$bin/zero_train" --model_name_or_path base --train_file train.jsonl
        --freeze 'transformer.wte.*' --learning_rate 3e-2 --lr_scheduler_type constant
        --logging_steps 1 "${@:2}")
    "${train[@]}" --output_dir whole --max_steps 4 --save_steps 2
    "${train[@]}" --output_dir half --max_steps 2 --save_strategy no
    mkdir "$name"
    mv whole/global_step2 whole/metrics.jsonl "$name"
    printf global_step2 >"$name/latest"
    mv half/model.safetensors "$name/expected.safetensors"
    rm -r whole half
}

keep two-ranks --nproc 2 --per_device_train_batch_size 2 --zero_stage 3
keep pipeline --nproc 2 --per_device_train_batch_size 4 --pipeline_stages 2
keep bf16 --per_device_train_batch_size 4 --bf16
keep left-out --per_device_train_batch_size 4 --exclude_frozen_parameters
