#include "tests/tools/cli/words.h"
#include "tools/cli/flags.h"
#include "train/args/flags.h"

#define MODEL "--model_name_or_path m "
#define TRAIN MODEL "--train_file t "
#define ACCUMULATE TRAIN "--accelerator_config {gradient_accumulation_kwargs:"

static cz_status settle(const char *line, cz_train_options *options, cz_error *err)
{
    const words w = split_words(line);
    cz_args args;
    *options = cz_train_options_default();
    CZ_TRY(cz_args_parse(&cz_train_command, w.argc, w.argv, options, &args, err));
    const cz_status status = cz_train_options_settle(options, err);
    cz_args_clear(&args);
    return status;
}

static cz_train_options options_of(const char *line)
{
    cz_train_options options;
    assert_ok(settle(line, &options, &err));
    return options;
}

static void a_trainer_command_line_carries_over(void **state)
{
    (void)state;
    const cz_train_options o = options_of(
        TRAIN "--local_rank=-1 --bf16 True --tf32 True --evaluation_strategy no --block_size 128 "
              "--save_strategy epoch --save_total_limit 1 --learning_rate 2e-5 --weight_decay 0. "
              "--lr_scheduler_type cosine --report_to tensorboard wandb --optim adamw_torch "
              "--group_by_length False --shuffle no --config ds.json --save-dtype bf16 "
              "--device cpu --max_steps -1 --dataloader_num_workers 4 --seed 7");
    assert_true(o.bf16 && !o.fp16 && !o.shuffle && o.packing && o.do_train && !o.do_eval);
    assert_true(o.max_seq_length == 128 && o.save_total_limit == 1 && o.seed == 7);
    assert_true(o.save_strategy == CZ_STRATEGY_EPOCH && o.device == CZ_USE_CPU);
    assert_true(o.learning_rate == 2e-5 && o.lr_scheduler_type == CZ_SCHEDULE_COSINE);
    assert_true(o.given.save_dtype && o.save_dtype == CZ_BF16);
    assert_true(o.given.weight_decay && !o.given.max_grad_norm);
    assert_string_equal(o.deepspeed, "ds.json");
}

static void other_scripts_names_and_harmless_values_are_taken(void **state)
{
    (void)state;
    const words w = split_words(
        "--model_name m --train_file t --max_seq_len 512 --use_gradient_checkpointing "
        "--use_flash_attn True --lora_r 4 --lora_target_modules q_proj v_proj --report_to wandb "
        "--label_smoothing_factor 0.0 --neftune_noise_alpha None --train_sampling_strategy random "
        "--optim adamw_bnb_8bit --no_cuda --run_name x --label_names labels "
        "--save_on_each_node False");
    cz_train_options o = cz_train_options_default();
    cz_args args;
    cz_string ignored = {0};
    assert_ok(cz_args_parse(&cz_train_command, w.argc, w.argv, &o, &args, &err));
    assert_ok(cz_train_options_settle(&o, &err));
    assert_true(o.max_seq_length == 512 && o.gradient_checkpointing && o.device == CZ_USE_CPU);
    assert_string_equal(o.lora_target_modules[1], "v_proj");
    assert_null(o.lora_target_modules[2]);
    assert_false(cz_reports_to_tensorboard(&o));
    assert_ok(cz_args_list_ignored(&args, &ignored, &err));
    assert_string_equal(ignored.data, " --run_name --use_flash_attn");
    free(ignored.data);
    cz_args_clear(&args);
}

static void files_imply_what_to_do(void **state)
{
    (void)state;
    static const struct {
        const char *line;
        bool trains;
        bool evaluates;
    } cases[] = {
        {TRAIN, true, false},
        {MODEL "--validation_file v", false, true},
        {TRAIN "--validation_file v", true, true},
        {TRAIN "--validation_file v --do_train", true, false},
        {TRAIN "--validation_file v --do_eval", false, true},
        {TRAIN "--validation_file v --do_eval false", true, false},
        {TRAIN "--validation_file v --do_train --eval_strategy epoch", true, true},
        {TRAIN "--validation_file v --do_train --eval_steps 5", true, true},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        const cz_train_options options = options_of(cases[i].line);
        if (options.do_train != cases[i].trains || options.do_eval != cases[i].evaluates)
            test_fail("%s", cases[i].line);
    }
}

static void flags_are_checked_against_each_other(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"", "--config_name to start from random weights\nthere is nothing to do"},
        {TRAIN "--config_name c", "drop one"},
        {MODEL "--do_train", "--train_file"},
        {TRAIN "--eval_strategy steps", "--validation_file"},
        {TRAIN "--validation_file v --eval_strategy epoch --do_eval false", "--do_eval is false"},
        {TRAIN "--bf16 --fp16", "exclude each other"},
        {TRAIN "--max_steps 0", "--max_steps is 0"},
        {TRAIN "--num_train_epochs 0", "--num_train_epochs is 0"},
        {TRAIN "--logging_steps 0", "--logging_steps is 0"},
        {TRAIN "--save_steps 2.5", "--save_steps is 2.5"},
        {TRAIN "--task translation", "not supported; give causal-lm"},
        {TRAIN "--do_predict", "give --test_file"},
        {TRAIN "--label_smoothing_factor 0.1", "--label_smoothing_factor is not supported"},
        {TRAIN "--deepspeed default_config.yaml", "yaml.safe_load("},
        {TRAIN "--load_best_model_at_end", "needs evaluations"},
        {TRAIN "--save_strategy best", "--save_strategy best needs evaluations"},
        {TRAIN "--use_cpu --device cuda", "exclude each other"},
        {TRAIN "--freeze_at a", "--freeze_at is 'a'; give a whole number of steps"},
        {TRAIN "--optim adafactor", "not supported"},
        {TRAIN "--save_on_each_node", "that all ranks share"},
        {TRAIN "--label_names stars", "--label_column"},
        {TRAIN "--accelerator_config {split_batch:true}", "\"split_batch\": true"},
        {TRAIN "--accelerator_config absent.json", "absent.json"},
        {ACCUMULATE "{num_steps:4}}", "--gradient_accumulation_steps"},
        {ACCUMULATE "{sync_with_dataloader:false}}", "ends with a step"},
        {TRAIN "--learning_rte 1", "did you mean --learning_rate?"},
        {TRAIN "--epochs 1", "did you mean --num_train_epochs?"},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        cz_train_options options;
        assert_fails(settle(cases[i][0], &options, &err), CZ_ERR_ARGUMENT, cases[i][1]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_trainer_command_line_carries_over),
        cmocka_unit_test(other_scripts_names_and_harmless_values_are_taken),
        cmocka_unit_test(files_imply_what_to_do),
        cmocka_unit_test(flags_are_checked_against_each_other),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
