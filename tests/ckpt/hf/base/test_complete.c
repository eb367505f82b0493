/* Checkpoints and bases are given as words: NAME has the key 1, and NAME:K the key K. A tensor is
 * [2, 2], unless its name ends in a mark: + for a third row, # for four dimensions. In a checkpoint
 * a first mark means: * frozen, ? missing, = missing and tied to the one before. The word ! says
 * that it has all of the model's names. */
#include <math.h>
#include <string.h>

#include "ckpt/hf/lora/adapter_base.h"
#include "core/numbers.h"
#include "core/text.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"

static void add_word(cz_ckpt *ckpt, char *word)
{
    const char mark = *word;
    if (mark == '!') {
        ckpt->names_all = true;
        return;
    }
    word += strchr("*?=", mark) != NULL;
    if (mark == '?' || mark == '=') {
        cz_names *firsts = &ckpt->missing_firsts;
        assert_ok(cz_names_add(&ckpt->missing, word, &err));
        assert_ok(
            cz_names_add(firsts, mark == '=' ? firsts->names[firsts->count - 1] : word, &err));
        return;
    }
    cz_entry entry = CZ_ENTRY_INIT;
    entry.kind = mark == '*' ? CZ_KIND_FROZEN : CZ_KIND_TRAINABLE;
    entry.key = strchr(word, ':') ? strtoul(strchr(word, ':') + 1, NULL, 10) : 1;
    entry.shape = (cz_shape){strchr(word, '#') ? 4 : 2, {strchr(word, '+') ? 3 : 2, 2, 1, 1}};
    word[strcspn(word, ":+#")] = '\0';
    entry.name = word;
    assert_ok(cz_table_add(ckpt->table, &entry, &err));
}

static cz_ckpt *ckpt_of(const char *words)
{
    cz_ckpt *ckpt = calloc(1, sizeof *ckpt);
    assert_non_null(ckpt);
    ckpt->fs = cz_system_fs();
    assert_ok(cz_format(&ckpt->dir, &err, "the tag"));
    assert_ok(cz_format(&ckpt->files_dir, &err, "%s", scratch_folder()));
    assert_ok(pattern_table(&ckpt->table, &err));
    char *rest = scratch_format("%s", words);
    while (rest)
        add_word(ckpt, strsep(&rest, " "));
    return ckpt;
}

static const char *base_of(const char *words)
{
    const char *path = scratch_format("%s/base.safetensors", scratch_folder());
    cz_ckpt *ckpt = ckpt_of(words);
    cz_export_options options = CZ_EXPORT_OPTIONS_INIT;
    options.no_sync = true;
    assert_ok(cz_table_export(ckpt->table, path, &options, &err));
    cz_ckpt_close(ckpt);
    return path;
}

static void hear(void *context, const char *message)
{
    const char **heard = context;
    *heard = scratch_format("%s [%s]", *heard, message);
}

/* The names with their keys and then the warnings, or else the error. */
static const char *assemble(const char *words, cz_weights_options options)
{
    const char *warnings = "";
    options.size = sizeof options;
    options.warn = hear;
    options.context = &warnings;
    cz_ckpt *ckpt = ckpt_of(words);
    cz_table *table = NULL;
    cz_error failure;
    const char *text = "";
    if (cz_ckpt_weights(ckpt, &options, &table, &failure) != CZ_OK)
        text = scratch_format(" failed: %s", failure.message);
    for (size_t i = 0; table && i < cz_table_n_entries(table); i++) {
        const char *name = cz_table_entry(table, i)->name;
        size_t key = 0;
        while (key < 10 && pattern_value(key, 3, CZ_FP32) != read_weight(table, name, NULL)[3])
            key++;
        text = scratch_format("%s %s:%zu", text, name, key);
    }
    cz_table_close(table);
    cz_ckpt_close(ckpt);
    return scratch_format("%s%s", text + 1, warnings);
}

static const char *with_base(const char *words, const char *base_words)
{
    return assemble(words, (cz_weights_options){.base = base_of(base_words)});
}

static void missing_tensors_are_named(void **state)
{
    (void)state;
    assert_contains(assemble("a ?b", (cz_weights_options){0}),
                    "failed: the tag holds no values for \"b\"");
    assert_contains(with_base("a ?b ?c", "a b"), "holds values for \"c\"");
    assert_string_equal(assemble("a ?b", (cz_weights_options){.allow_missing = true}),
                        "a:1 [left out, for lack of values: \"b\"]");
}

static void the_base_supplies_only_what_is_lacking(void **state)
{
    (void)state;
    assert_string_equal(with_base("a ?b", "a:2 b:3 h.attn.bias#:4"), "a:1 b:3");
    assert_contains(with_base("a", "a:2 b:3"), "a:1 b:3 [the base also supplies \"b\"");
    assert_string_equal(
        assemble("a *b ?c", (cz_weights_options){.base = base_of("a b c"), .exclude_frozen = true}),
        "a:1 [left out, for lack of values: \"c\"]");
}

static void names_may_differ_by_a_prefix(void **state)
{
    (void)state;
    assert_string_equal(with_base("m.t.a ?m.t.b =m.head", "a:2 b:3"), "m.t.a:1 m.t.b:3 m.head:3");
    assert_string_equal(with_base("0.model.a ?0.model.b", "r.a r.b:3"), "0.model.a:1 0.model.b:3");
    assert_string_equal(with_base("a ?b", "r.a:2 r.b:3 head:4"), "a:1 b:3");
    assert_string_equal(with_base("a ?LayerNorm.weight", "a LayerNorm.gamma:3"),
                        "a:1 LayerNorm.weight:3");
    assert_string_equal(
        assemble("m.a ?m.b", (cz_weights_options){.base = base_of("a b:3"), .strip_prefix = "m"}),
        "a:1 b:3");
    assert_contains(assemble("model.a", (cz_weights_options){.strip_prefix = "mod"}), "failed");
    assert_contains(assemble("m.a a", (cz_weights_options){.strip_prefix = "m."}), "two tensors");
}

static void a_trained_tensor_keeps_its_ties(void **state)
{
    (void)state;
    assert_string_equal(with_base("wte.weight", "wte.weight:2 lm_head.weight:2"),
                        "wte.weight:1 lm_head.weight:1");
    assert_contains(with_base("wte.weight", "wte.weight:2 lm_head.weight:3"),
                    "wte.weight:1 lm_head.weight:3 [");
    assert_contains(with_base("a ?wte.weight ?lm_head.weight", "a wte.weight"), "failed");
}

static void a_wrong_base_is_never_silent(void **state)
{
    (void)state;
    assert_contains(with_base("a", "b"), "has no tensor in common");
    assert_contains(with_base("a ?b", "a+ b"), "failed: \"a\" is [2, 2] in the checkpoint");
    assert_contains(with_base("x.a y.a", "a"), "as well under \"x.\" as under \"y.\"");
    assert_contains(with_base("a b", "a"), "[the base lacks \"b\"");
    assert_contains(with_base("*a *b *c *d *e *f *g *h *i *j", "a b c d e f g h i j:2"), "failed");
    assert_contains(with_base("*wte.weight+", "wte.weight:2"), "has other values in \"wte.weight");
    assert_string_equal(with_base("*wte.weight+", "wte.weight"), "wte.weight:1");
    assert_contains(
        assemble("a *b", (cz_weights_options){.base = base_of("a b:2"), .exclude_frozen = true}),
        "failed");
}

static void only_rounding_to_16_bits_is_forgiven(void **state)
{
    (void)state;
    assert_true(cz_is_same_weight(0.1F, 0.10009765625F));   /* bf16 */
    assert_true(cz_is_same_weight(0.0999755859375F, 0.1F)); /* fp16 */
    assert_true(cz_is_same_weight(1e-9F, 0));
    assert_false(cz_is_same_weight(0.1F, 0.1001F));
    assert_false(cz_is_same_weight(0.10009765625F, 0.1011F));
    assert_false(cz_is_same_weight(NAN, 1));
}

static void an_untrained_copy_never_joins_the_trained_tensor(void **state)
{
    (void)state;
    assert_string_equal(with_base("a lm_head.weight", "a embed_out.weight:2 b:3"),
                        "a:1 lm_head.weight:1 b:3 [the base also supplies \"b\", which the "
                        "checkpoint does not mention]");
    assert_string_equal(with_base("model.language_model.a ?model.language_model.b ?lm_head.weight",
                                  "language_model.model.a language_model.model.b:2 "
                                  "language_model.lm_head.weight:3"),
                        "model.language_model.a:1 model.language_model.b:2 lm_head.weight:3");
    assert_null(strstr(with_base("! a h.0.new", "a h.0.old:2 b:2"), ":2"));
    assert_null(strstr(with_base("a h.0.new", "a h.0.old:2"), ":2"));
    assert_contains(with_base("a h.0.new", "a h.0.old:2 b:2"), "may be the untrained copy");
    assert_contains(with_base("a h.0.experts.up", "a h.0.experts.0.w1:2 h.0.q:3"),
                    "a:1 h.0.experts.up:1 h.0.q:3 [");
    assert_contains(with_base("a head", "a pooler:2 b:3"), "a:1 head:1 pooler:2 b:3 [");
}

static void a_resized_embedding_has_no_head_of_the_old_size(void **state)
{
    (void)state;
    assert_contains(with_base("wte.weight+", "wte.weight lm_head.weight:2"), "had 3 tokens");
}

static void a_tied_head_is_not_the_whole_base(void **state)
{
    (void)state;
    const char *const cases[] = {
        "q.lora_A.weight *q.base_layer.weight *lm_head.weight",
        "q.lora_A.weight *lm_head.weight",
        "lm_head.lora_A.weight *lm_head.base_layer.weight",
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        cz_ckpt *ckpt = ckpt_of(cases[i]);
        assert_int_equal(cz_holds_base(ckpt), i == 0);
        cz_ckpt_close(ckpt);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(missing_tensors_are_named),
        cmocka_unit_test(the_base_supplies_only_what_is_lacking),
        cmocka_unit_test(names_may_differ_by_a_prefix),
        cmocka_unit_test(a_trained_tensor_keeps_its_ties),
        cmocka_unit_test(a_wrong_base_is_never_silent),
        cmocka_unit_test(only_rounding_to_16_bits_is_forgiven),
        cmocka_unit_test(an_untrained_copy_never_joins_the_trained_tensor),
        cmocka_unit_test(a_resized_embedding_has_no_head_of_the_old_size),
        cmocka_unit_test(a_tied_head_is_not_the_whole_base),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
