/* Each task and LoRA, from the flags to the output folder. tests/python/programs/test_tasks.py
 * loads such folders in the libraries that they are for. */
#include <math.h>
#include <string.h>

#include "tests/e2e/results.h"
#include "tests/support/support.h"

#define BYTE_TOKENIZER TEST_SOURCE_DIR "/tools/demo/small-model"
#define POOLING "1_Pooling/config.json"
#define MODULE(type, path)                                                                         \
    "{\"type\": \"sentence_transformers.models." type "\", \"path\": \"" path "\"}"
#define TWO_MODULES MODULE("Transformer", "") ", " MODULE("Pooling", "1_Pooling")

static void put(const char *dir, const char *name, const char *text)
{
    write_file(in(dir, name), text, strlen(text));
}

static bool holds(const char *dir, const char *name)
{
    return cz_is_file(cz_system_fs(), in(dir, name));
}

/* A member of a JSON file, as text without spaces. */
static const char *member(const char *dir, const char *name, const char *key)
{
    cJSON *json = NULL;
    assert_ok(cz_json_load(cz_system_fs(), in(dir, name), CZ_MIB, &json, &err));
    char *printed = cJSON_PrintUnformatted(cz_json_get(json, key));
    const char *text = scratch_format("%s", printed ? printed : "absent");
    cJSON_free(printed);
    cJSON_Delete(json);
    return text;
}

static double eval_loss(const char *dir)
{
    return strtod(member(dir, "eval_results.json", "eval_loss"), NULL);
}

/* A language model with weights, made from the config and the tokenizer in `dir`. */
static const char *pretrain(const char *dir)
{
    const char *out = scratch_folder();
    run_command(COMMAND("zero_train", "--config_name", dir, "--train_file", text_file(),
                        "--max_steps", "1", "--save_strategy", "no", "--output_dir", out),
                0);
    return out;
}

static const char *decoder(void)
{
    static const char *made;
    if (made)
        return made;
    const char *dir = copy_of(BYTE_TOKENIZER);
    put(dir, "config.json",
        "{\"model_type\": \"gpt2\", \"vocab_size\": 260, \"n_positions\": 64, \"n_embd\": 16, "
        "\"n_head\": 2, \"n_layer\": 2, \"initializer_range\": 0.2, \"eos_token_id\": 256}");
    return made = pretrain(dir);
}

static const char *encoder(void)
{
    static const char *made;
    if (made)
        return made;
    const char *dir = scratch_folder();
    const char *vocabulary = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n";
    for (int letter = 'a'; letter <= 'z'; letter++)
        vocabulary = scratch_format("%s%c\n##%c\n", vocabulary, letter, letter);
    put(dir, "vocab.txt", vocabulary);
    put(dir, "tokenizer_config.json", "{\"do_lower_case\": false}");
    put(dir, "config.json",
        "{\"model_type\": \"bert\", \"vocab_size\": 57, \"max_position_embeddings\": 24, "
        "\"hidden_size\": 16, \"num_attention_heads\": 2, \"num_hidden_layers\": 2, "
        "\"intermediate_size\": 24, \"initializer_range\": 0.2}");
    return made = pretrain(dir);
}

static const char *labelled(void)
{
    return scratch_file("rows.csv", "text,label\nhigh tide,yes\nebb,no\nthe moon,maybe\n"
                                    "calm sea,no\nstorm,yes\n");
}

static const char *pairs(void)
{
    return scratch_file("pairs.csv", "sentence1,sentence2,score\nhigh tide,flood,0.9\n"
                                     "ebb,the moon pulls,0.2\ncalm sea,storm,0\n");
}

static command tune(const char *model, const char *data, const char *out)
{
    return COMMAND("zero_train", "--model_name_or_path", model, "--train_file", data,
                   "--validation_file", data, "--max_steps", "4", "--learning_rate", "1e-2",
                   "--per_device_train_batch_size", "2", "--output_dir", out);
}

/* The loss of a run that is given nothing but the model and the data. */
static double evaluate(const char *model, const char *data)
{
    const char *out = scratch_folder();
    run_command(COMMAND("zero_train", "--model_name_or_path", model, "--validation_file", data,
                        "--output_dir", out),
                0);
    return eval_loss(out);
}

static const char *export_model(const char *run)
{
    const char *folder = in(scratch_folder(), "model");
    run_command(COMMAND("zero_to_fp32", run, folder), 0);
    return folder;
}

static void each_task_resumes_and_gives_a_model_that_evaluates_alike(void **state)
{
    (void)state;
    const char *const cases[][4] = {
        {encoder(), text_file(), "as a masked-lm", "[\"BertForMaskedLM\"]"},
        {encoder(), labelled(), "as a sequence-", "[\"BertForSequenceClassification\"]"},
        {decoder(), labelled(), "as a sequence-", "[\"GPT2ForSequenceClassification\"]"},
        {encoder(), pairs(), "as a sentence-similarity", "[\"BertModel\"]"},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        const char *model = cases[i][0];
        const char *data = cases[i][1];
        const char *out = scratch_folder();
        const char *resumed = scratch_folder();
        assert_contains(run_command(WITH(tune(model, data, out), "--save_steps", "2"), 0).err,
                        cases[i][2]);
        assert_string_equal(member(out, "config.json", "architectures"), cases[i][3]);
        assert_near(evaluate(out, data), eval_loss(out), 0);
        assert_near(evaluate(export_model(out), data), eval_loss(out), 0);

        const outcome result = run_command(
            WITH(tune(model, data, resumed), "--resume_from_checkpoint", in(out, "global_step2")),
            0);
        assert_null(strstr(result.err, "changed: the model's"));
        assert_same_file(in(out, "model.safetensors"), in(resumed, "model.safetensors"));
    }
}

static void a_classifier_keeps_its_labels(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    assert_contains(run_command(tune(decoder(), labelled(), out), 0).err,
                    "labels:  \"maybe\", \"no\"");
    assert_string_equal(member(out, "config.json", "id2label"),
                        "{\"0\":\"maybe\",\"1\":\"no\",\"2\":\"yes\"}");
    assert_string_equal(member(out, "config.json", "label2id"), "{\"maybe\":0,\"no\":1,\"yes\":2}");
    assert_string_equal(member(out, "config.json", "pad_token_id"), "256");
    assert_string_equal(member(out, "tokenizer_config.json", "pad_token"), "\"<|endoftext|>\"");
    assert_string_equal(member(decoder(), "config.json", "pad_token_id"), "absent");

    const char *again = scratch_folder();
    run_command(tune(out, scratch_file("few.csv", "text,label\na,yes\nb,no\n"), again), 0);
    assert_same_file(in(out, "config.json"), in(again, "config.json"));

    const char *other = scratch_file("other.csv", "text,label\na,up\nb,down\nc,level\n");
    const command c = COMMAND("--resume_from_checkpoint", out, "--ignore_data_skip");
    assert_contains(run_command(concat(tune(decoder(), other, out), c), 1).err, "\"up\"");
    assert_contains(
        run_command(concat(WITH(tune(decoder(), labelled(), out), "--task", "causal-lm"), c), 1)
            .err,
        "was trained as a sequence-classification");
    assert_contains(
        run_command(WITH(tune(decoder(), labelled(), scratch_folder()), "--test_file", other), 1)
            .err,
        "\"up\"");
}

static double result_of(const char *dir, const char *key)
{
    return strtod(member(dir, "predict_results.json", key), NULL);
}

/* The lines of predictions.jsonl, from a run that is given no labels but the model's. */
static cJSON *predict(const char *model, const char *data, command flags, const char *out)
{
    const command c = COMMAND("zero_train", "--model_name_or_path", model, "--test_file", data,
                              "--per_device_eval_batch_size", "2", "--output_dir", out);
    run_command(concat(c, flags), 0);
    return read_lines(out, "predictions.jsonl");
}

static const char *overfit(const char *model, const char *data)
{
    const char *out = scratch_folder();
    run_command(WITH(tune(model, data, out), "--max_steps", "60", "--per_device_train_batch_size",
                     "5", "--save_strategy", "no"),
                0);
    return out;
}

static void a_classifier_predicts_the_names_that_it_learnt(void **state)
{
    (void)state;
    static const char *const learnt[] = {"yes", "no", "maybe", "no", "yes"};
    const char *model = overfit(decoder(), labelled());
    /* The first answer is changed, and the third file has none. */
    const char *const files[] = {
        labelled(),
        scratch_file("test.csv", "text,label\nhigh tide,no\nebb,no\nthe moon,maybe\n"
                                 "calm sea,no\nstorm,yes\n"),
        scratch_file("test.csv", "text\nhigh tide\nebb\nthe moon\ncalm sea\nstorm\n"),
    };
    const char *outs[CZ_LENGTH(files)];
    double log_sum = 0;
    for (size_t i = 0; i < CZ_LENGTH(files); i++) {
        outs[i] = scratch_folder();
        cJSON *lines = predict(model, files[i], COMMAND("--nproc", i == 1 ? "2" : "1"), outs[i]);
        assert_int_equal(cJSON_GetArraySize(lines), CZ_LENGTH(learnt));
        for (int row = 0; row < (int)CZ_LENGTH(learnt); row++) {
            const cJSON *line = cJSON_GetArrayItem(lines, row);
            assert_near(number_in(line, "index"), row, 0);
            assert_string_equal(cJSON_GetStringValue(cz_json_get(line, "label")), learnt[row]);
            log_sum += i == 0 ? log(number_in(line, "score")) : 0;
        }
        cJSON_Delete(lines);
    }
    assert_near(result_of(outs[0], "predict_loss"), -log_sum / 5, 1e-5);
    assert_near(result_of(outs[0], "predict_accuracy"), 1, 0);
    assert_near(result_of(outs[1], "predict_accuracy"), 0.8, 1e-6);
    assert_near(result_of(outs[1], "predict_f1"), (1 + 0.8 + 2.0 / 3) / 3, 1e-6);
    assert_string_equal(member(outs[2], "predict_results.json", "predict_accuracy"), "absent");
}

static void an_encoders_metrics_are_those_of_its_predictions(void **state)
{
    (void)state;
    static const double scores[] = {1, 4, 0}; /* It learnt 4.5, 1 and 0. */
    const char *data = scratch_file("pairs.csv", "sentence1,sentence2,score\nhigh tide,flood,1\n"
                                                 "ebb,the moon pulls,4\ncalm sea,storm,0\n");
    const char *model = overfit(encoder(), pairs());
    const char *out = scratch_folder();
    cJSON *lines =
        predict(model, data,
                COMMAND("--task", "sentence-similarity", "--score_max", "5", "--nproc", "2"), out);
    assert_int_equal(cJSON_GetArraySize(lines), 3);
    double sum = 0;
    double squares = 0;
    double products = 0;
    double errors = 0;
    for (int row = 0; row < 3; row++) {
        const double predicted = number_in(cJSON_GetArrayItem(lines, row), "score");
        sum += predicted;
        squares += predicted * predicted;
        products += predicted * (scores[row] - 5.0 / 3);
        errors += pow((predicted - scores[row]) / 5, 2);
    }
    cJSON_Delete(lines);
    const double spreads = (squares - sum * sum / 3) * (17 - 25.0 / 3);
    assert_near(result_of(out, "predict_loss"), errors / 3, 1e-5);
    assert_near(result_of(out, "predict_pearson"), products / sqrt(spreads), 1e-5);
    assert_near(result_of(out, "predict_spearman"), 0.5, 1e-6);
    assert_contains(run_command(tune(model, data, scratch_folder()), 1).err, "--score_max");
}

static void generation_stops_at_the_token_that_ended_the_answers(void **state)
{
    (void)state;
    const char *model = copy_of(decoder());
    const char *data =
        scratch_file("rows.jsonl", "{\"prompt\": \"tide?\", \"completion\": \"high\"}\n");
    put(model, "generation_config.json", "{\"eos_token_id\": 10, \"top_k\": 7}");
    const char *out = scratch_folder();
    run_command(tune(model, data, out), 0);
    assert_string_equal(member(out, "generation_config.json", "eos_token_id"), "[256,10]");
    assert_string_equal(member(out, "generation_config.json", "top_k"), "7");
}

static const char *sentence_model(const char *name, const char *text)
{
    const char *dir = copy_of(encoder());
    assert_ok(cz_make_folders(cz_system_fs(), in(dir, "1_Pooling"), &err));
    put(dir, "modules.json", "[" TWO_MODULES ", " MODULE("Normalize", "2_Normalize") "]");
    put(dir, POOLING, "{\"pooling_mode_cls_token\": true, \"pooling_mode_mean_tokens\": false}");
    put(dir, name, text);
    return dir;
}

static void a_sentence_models_files_are_followed_and_written_back(void **state)
{
    (void)state;
    const char *model = sentence_model("sentence_bert_config.json",
                                       "{\"max_seq_length\": 7, \"do_lower_case\": true}");
    const char *out = scratch_folder();
    const outcome result = run_command(WITH(tune(model, pairs(), out), "--nproc", "2"), 0);
    assert_contains(result.err, "pooling: the first token");
    assert_contains(result.err, "truncated to 7 tokens");
    const char *const folders[] = {out, export_model(out)};
    for (size_t i = 0; i < CZ_LENGTH(folders); i++) {
        assert_same_file(in(folders[i], "modules.json"), in(model, "modules.json"));
        assert_same_file(in(folders[i], POOLING), in(model, POOLING));
        assert_string_equal(member(folders[i], "sentence_bert_config.json", "max_seq_length"), "7");
    }
    assert_near(evaluate(out, scratch_file("a.csv", "sentence1,sentence2,score\nEBB,Sea,0.5\n")),
                evaluate(out, scratch_file("b.csv", "sentence1,sentence2,score\nebb,sea,0.5\n")),
                0);
}

static void what_a_sentence_model_has_beyond_that_is_refused(void **state)
{
    (void)state;
    static const char *const cases[][3] = {
        {"modules.json", "[" TWO_MODULES ", " MODULE("Dense", "2_Dense") "]", "models.Dense"},
        {"modules.json", "{}", "no Transformer"},
        {POOLING, "{\"pooling_mode_max_tokens\": true}", "max_tokens"},
        {POOLING, "{\"pooling_mode\": [\"cls\", \"mean\"]}", "2 poolings"},
        {"config_sentence_transformers.json",
         "{\"prompts\": {\"query\": \"Q: \"}, \"default_prompt_name\": \"query\"}",
         "prompt \"query\""},
    };
    const char *model = NULL;
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        model = sentence_model(cases[i][0], cases[i][1]);
        assert_contains(run_command(tune(model, pairs(), scratch_folder()), 1).err, cases[i][2]);
    }
    const char *out = scratch_folder();
    run_command(tune(model, labelled(), out), 0);
    assert_false(holds(out, "modules.json"));
}

static command adapt(const char *model, const char *data, const char *out)
{
    return WITH(tune(model, data, out), "--lora_r", "2", "--lora_alpha", "6", "--lora_dropout",
                "0.1", "--lora_target_modules", "all-linear");
}

static void an_adapter_resumes_and_merges(void **state)
{
    (void)state;
    const char *const cases[][2] = {
        {decoder(), text_file()},
        {decoder(), labelled()},
        {encoder(), text_file()},
        {encoder(), pairs()},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        const char *base = cases[i][0];
        const char *data = cases[i][1];
        const char *out = scratch_folder();
        const char *resumed = scratch_folder();
        const char *merged = in(scratch_folder(), "merged");
        const command flags = COMMAND("--save_steps", "2", "--exclude_frozen_parameters");
        run_command(concat(adapt(base, data, out), flags), 0);
        assert_false(holds(out, "config.json") || holds(out, "model.safetensors"));
        run_command(COMMAND("zero_to_fp32", out, merged, "--merge_lora", "--base", base), 0);
        assert_near(evaluate(merged, data), eval_loss(out), 1e-5);
        assert_same_file(in(out, "base_config.json"), in(export_model(out), "base_config.json"));

        run_command(
            WITH(adapt(base, data, resumed), "--resume_from_checkpoint", in(out, "global_step2")),
            0);
        assert_same_file(in(out, "adapter_model.safetensors"),
                         in(resumed, "adapter_model.safetensors"));
    }
}

static void an_adapter_holds_its_frozen_parts_and_refuses_misuse(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const command c = WITH(adapt(decoder(), labelled(), out), "--freeze", "transformer.h.0.*",
                           "--freeze_at", "2:score.weight", "--nproc", "2", "--zero_stage", "3");
    assert_contains(run_command(c, 0).err, "LoRA:    rank 2, alpha 6, dropout 0.1, on 8 layers");
    assert_string_equal(member(out, "adapter_config.json", "target_modules"),
                        "[\"c_attn\",\"c_proj\",\"c_fc\"]");
    assert_string_equal(member(out, "adapter_config.json", "modules_to_save"), "[\"score\"]");
    const char *adapter = in(out, "adapter_model.safetensors");
    const char *listed = run_command(COMMAND("zero_ckpt", "inspect", adapter), 0).out;
    assert_int_equal(count_occurrences(listed, "base_model.model."), 8 * 2 + 1);
    assert_equal_weights(adapter, export_model(out));

    const command resume = COMMAND("--resume_from_checkpoint", out);
    const command again = concat(adapt(decoder(), labelled(), out), resume);
    const command scoring = WITH(adapt(decoder(), labelled(), out), "--do_eval");
    const double loss = eval_loss(out);
    assert_contains(run_command(scoring, 2).err, "a new adapter would score as its base");
    run_command(concat(scoring, resume), 0);
    assert_near(eval_loss(out), loss, 1e-6);
    assert_contains(run_command(WITH(again, "--lora_alpha", "8"), 1).err, "--lora_alpha 6");
    assert_contains(run_command(concat(tune(decoder(), labelled(), out), resume), 1).err,
                    "--lora_r 2");
    assert_contains(run_command(WITH(again, "--use_rslora"), 1).err, "--use_rslora false");
    assert_contains(run_command(WITH(again, "--lora_modules_to_save", "wte"), 1).err,
                    "--lora_modules_to_save [");
    assert_contains(run_command(tune(in(out, "global_step4"), labelled(), scratch_folder()), 1).err,
                    "--merge_lora");
    assert_contains(
        run_command(WITH(adapt(decoder(), labelled(), decoder()), "--overwrite_output_dir"), 1).err,
        "would replace its base");
}

static void an_adapter_as_the_model_scores_trains_and_resumes(void **state)
{
    (void)state;
    const char *const cases[][3] = {
        {decoder(), text_file(), "lm_head,ln_1"},
        {decoder(), labelled(), "wte"},
        {encoder(), text_file(), "LayerNorm"},
        {encoder(), pairs(), "embeddings"},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        const char *data = cases[i][1];
        const char *first = scratch_folder();
        const char *out = scratch_folder();
        const char *resumed = scratch_folder();
        const char *merged = in(scratch_folder(), "merged");
        run_command(WITH(adapt(cases[i][0], data, first), "--use_rslora", "--lora_modules_to_save",
                         cases[i][2]),
                    0);
        assert_near(evaluate(first, data), eval_loss(first), 1e-6);

        const command slim = COMMAND("--save_steps", "2", "--exclude_frozen_parameters");
        run_command(concat(tune(first, data, out), slim), 0);
        assert_same_file(in(first, "adapter_config.json"), in(out, "adapter_config.json"));
        run_command(COMMAND("zero_to_fp32", out, merged, "--merge_lora", "--base", cases[i][0]), 0);
        assert_near(evaluate(merged, data), eval_loss(out), 1e-5);

        const command resume = COMMAND("--resume_from_checkpoint", in(out, "global_step2"));
        run_command(concat(tune(i % 2 ? first : out, data, resumed), resume), 0);
        assert_same_file(in(out, "adapter_model.safetensors"),
                         in(resumed, "adapter_model.safetensors"));
    }
}

static void an_adapter_as_the_model_refuses_what_would_change_it(void **state)
{
    (void)state;
    const char *first = scratch_folder();
    const command make = WITH(tune(decoder(), text_file(), first), "--use_peft");
    assert_contains(run_command(WITH(make, "--lora_modules_to_save", "head"), 1).err,
                    "matches none");
    assert_contains(run_command(WITH(make, "--lora_modules_to_save", "wpe"), 0).err,
                    "rank 16, alpha 32, dropout 0.05");
    const command c = tune(first, text_file(), scratch_folder());
    const struct {
        command flags;
        const char *cause;
    } misuses[] = {
        {COMMAND("--lora_r", "4"), "which --lora_r contradicts"},
        {COMMAND("--use_peft", "--use_rslora"), "which --use_rslora contradicts"},
        {COMMAND("--use_peft", "--lora_target_modules", "all-linear"), "lacks transformer.h.0."},
        {COMMAND("--use_peft", "--lora_modules_to_save", "ln_f"), "would be lost"},
        {COMMAND("--output_dir", first, "--overwrite_output_dir"), "is an input of this run"},
        {COMMAND("--output_dir", decoder(), "--overwrite_output_dir"), "would replace its base"},
    };
    for (size_t i = 0; i < CZ_LENGTH(misuses); i++)
        assert_contains(run_command(concat(c, misuses[i].flags), 1).err, misuses[i].cause);
    const command dropout = WITH(c, "--lora_dropout", "0.25");
    assert_contains(run_command(WITH(dropout, "--model_name_or_path", decoder()), 2).err,
                    "add --lora_r");
    assert_contains(run_command(WITH(dropout, "--output_dir", scratch_folder()), 0).err,
                    "rank 16, alpha 32, dropout 0.25");

    static const char *const configs[][2] = {
        {"\"use_dora\": true", "has use_dora"},
        {"\"alpha_pattern\": {\"c_attn\": 1}", "has alpha_pattern"},
        {"\"bias\": \"all\"", "biases that train"},
        {"\"init_lora_weights\": \"pissa\"", "has pissa"},
        {"\"r\": 1e30", "a whole number from 1"},
        {"\"r\": 16", "names no base"},
        {"\"base_model_name_or_path\": \"/no/such\"", "base_model_name_or_path in the"},
    };
    for (size_t i = 0; i < CZ_LENGTH(configs); i++) {
        put(first, "adapter_config.json",
            scratch_format("{\"peft_type\": \"LORA\", %s}", configs[i][0]));
        assert_contains(run_command(c, 1).err, configs[i][1]);
    }
}

static void dtype_is_that_of_the_output_and_of_a_16_bit_run(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const char *twin = scratch_folder();
    const command c = tune(decoder(), text_file(), out);
    const char *config = scratch_file("fp32.json", "{\"bf16\": {\"enabled\": false}}");
    assert_contains(run_command(WITH(c, "--dtype", "bfloat16", "--deepspeed", config), 1).err,
                    "--dtype bfloat16");
    run_command(WITH(c, "--dtype", "bfloat16"), 0);
    run_command(WITH(tune(decoder(), text_file(), twin), "--bf16", "--save_dtype", "bf16"), 0);
    assert_same_file(in(out, "model.safetensors"), in(twin, "model.safetensors"));
    const command mixed = WITH(c, "--resume_from_checkpoint", "auto", "--max_steps", "5", "--bf16");
    assert_contains(run_command(WITH(mixed, "--torch_dtype", "float16"), 0).err,
                    "changed: --dtype, from bf16 to fp16");
    assert_string_equal(member(out, "config.json", "dtype"), "\"float16\"");
    assert_string_equal(member(out, "resolved_config.json", "bf16"),
                        member(twin, "resolved_config.json", "bf16"));
}

static void a_frozen_tensor_from_the_seed_is_never_left_out(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const command c = WITH(tune(decoder(), labelled(), out), "--freeze", "score.*", "--unfreeze_at",
                           "3:score.*", "--exclude_frozen_parameters");
    assert_contains(run_command(c, 0).err, "--exclude_frozen_parameters has no effect");
    assert_near(evaluate(export_model(out), labelled()), eval_loss(out), 0);
}

static void a_wrong_pattern_shows_before_the_rows_are_read(void **state)
{
    (void)state;
    const char *data = scratch_file(
        "rows.jsonl", "{\"text\": \"a\", \"label\": 1}\n{\"text\": \"b\", \"label\": [0, 1]}\n");
    const command c = tune(decoder(), data, scratch_folder());
    assert_contains(run_command(c, 1).err, "line 2");
    assert_contains(run_command(WITH(c, "--freeze", "lm_head.*"), 1).err, "matches no tensor");
}

static void overwriting_leaves_nothing_of_the_other_model(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const command flags = COMMAND("--overwrite_output_dir", "--save_strategy", "no");
    run_command(concat(tune(encoder(), pairs(), out), flags), 0);
    assert_true(holds(out, "modules.json") && holds(out, POOLING) && holds(out, "vocab.txt"));
    run_command(concat(adapt(decoder(), labelled(), out), flags), 0);
    assert_string_equal(list_folder(out),
                        "adapter_config.json adapter_model.safetensors base_config.json "
                        "eval_metrics.jsonl eval_results.json metrics.jsonl resolved_config.json "
                        "tokenizer.json tokenizer_config.json training.svg");
    assert_contains(run_command(tune(decoder(), labelled(), out), 1).err, "from another run");
    run_command(concat(tune(decoder(), labelled(), out), flags), 0);
    assert_string_equal(list_folder(out),
                        "config.json eval_metrics.jsonl eval_results.json metrics.jsonl "
                        "model.safetensors resolved_config.json tokenizer.json "
                        "tokenizer_config.json training.svg");
}

static void the_plan_counts_the_tasks_head_and_rows(void **state)
{
    (void)state;
    const command c = COMMAND("zero_plan", "--model_name_or_path", decoder());
    /* Two layers of 16 by 48, with factors of rank 2, and a head for two labels. */
    assert_contains(
        run_command(WITH(c, "--lora_r", "2", "--task", "sequence-classification"), 0).out,
        "of which 288 train");
    assert_contains(run_command(WITH(c, "--task", "sentence-similarity", "--do_predict"), 0).out,
                    "evaluation:  16 rows of 64 tokens");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_task_resumes_and_gives_a_model_that_evaluates_alike),
        cmocka_unit_test(a_classifier_keeps_its_labels),
        cmocka_unit_test(a_classifier_predicts_the_names_that_it_learnt),
        cmocka_unit_test(an_encoders_metrics_are_those_of_its_predictions),
        cmocka_unit_test(generation_stops_at_the_token_that_ended_the_answers),
        cmocka_unit_test(a_sentence_models_files_are_followed_and_written_back),
        cmocka_unit_test(what_a_sentence_model_has_beyond_that_is_refused),
        cmocka_unit_test(an_adapter_resumes_and_merges),
        cmocka_unit_test(an_adapter_holds_its_frozen_parts_and_refuses_misuse),
        cmocka_unit_test(an_adapter_as_the_model_scores_trains_and_resumes),
        cmocka_unit_test(an_adapter_as_the_model_refuses_what_would_change_it),
        cmocka_unit_test(dtype_is_that_of_the_output_and_of_a_16_bit_run),
        cmocka_unit_test(a_frozen_tensor_from_the_seed_is_never_left_out),
        cmocka_unit_test(a_wrong_pattern_shows_before_the_rows_are_read),
        cmocka_unit_test(overwriting_leaves_nothing_of_the_other_model),
        cmocka_unit_test(the_plan_counts_the_tasks_head_and_rows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
