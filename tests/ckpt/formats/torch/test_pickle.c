#include <string.h>

#include "ckpt/formats/torch/limits.h"
#include "ckpt/formats/torch/node.h"
#include "ckpt/formats/torch/pickle.h"
#include "tests/ckpt/formats/torch/build.h"

/* "module.Name", of an object or of a class itself. */
static const char *class_of(const cz_value *value)
{
    assert_non_null(value);
    const cz_value *maker = value->type == CZ_NODE_CLASS ? value : value->instance->maker;
    assert_int_equal(maker->type, CZ_NODE_CLASS);
    return maker->text;
}

static double number_of(const cz_value *value)
{
    double number = 0;
    assert_true(cz_value_number(value, &number));
    return number;
}

static void check_numbers(const cz_value *numbers)
{
    const double expected[] = {1, 255, 65535, -2, 0x1p40, -0x1p63};
    size_t size = 0;
    assert_int_equal(cz_value_count(numbers), 9);
    assert_int_equal(cz_value_type_of(cz_value_item(numbers, 0)), CZ_VALUE_NONE);
    assert_int_equal(cz_value_type_of(cz_value_item(numbers, 1)), CZ_VALUE_BOOL);
    for (size_t i = 0; i < CZ_LENGTH(expected); i++) {
        assert_near(number_of(cz_value_item(numbers, i + 1)), expected[i], 0);
        assert_int_equal(cz_value_size(cz_value_item(numbers, i + 1), &size), expected[i] >= 0);
    }
    assert_int_equal(cz_value_type_of(cz_value_item(numbers, 7)), CZ_VALUE_OTHER);
    assert_near(number_of(cz_value_item(numbers, 8)), 0.1, 0);
    assert_null(cz_value_item(numbers, 9));
}

static void check_containers(const cz_value *root)
{
    cz_shape shape;
    assert_true(cz_value_shape(cz_value_get(root, "size"), &shape));
    assert_true(shape.n_dims == 2 && shape.dims[0] == 2 && shape.dims[1] == 3);
    assert_near(number_of(cz_value_item(cz_value_get(root, "set"), 0)), 5, 0);
    assert_near(number_of(cz_value_item(cz_value_get(root, "frozen"), 0)), 6, 0);
    const char *dicts[] = {"default", "counter", "options"};
    for (size_t i = 0; i < CZ_LENGTH(dicts); i++) {
        const cz_value *dict = cz_value_get(root, dicts[i]);
        assert_int_equal(cz_value_type_of(dict), CZ_VALUE_DICT);
        assert_string_equal(cz_value_text(cz_value_key(dict, 0)), "a");
        assert_near(number_of(cz_value_get(dict, "a")), (double)i + 1, 0);
    }
    const cz_value *cycle = cz_value_get(root, "cycle");
    const cz_value *shared = cz_value_get(root, "shared");
    assert_ptr_equal(cz_value_item(cycle, 0), cycle);
    assert_int_equal(cz_value_count(cz_value_item(shared, 0)), 2);
    assert_ptr_equal(cz_value_item(shared, 0), cz_value_item(shared, 1));
}

static void every_protocol_gives_the_same_values(void **state)
{
    (void)state;
    for (int protocol = 0; protocol <= 5; protocol++) {
        cz_torch_file *file = open_file(scratch_format(FIXTURE("legacy-state-%d.pt"), protocol));
        const cz_value *root = cz_torch_root(file);
        check_numbers(cz_value_get(root, "numbers"));
        check_containers(root);
        assert_string_equal(cz_value_text(cz_value_get(root, "text")), "plain");
        assert_int_equal(cz_value_type_of(cz_value_get(root, "bytes")), CZ_VALUE_OTHER);
        assert_string_equal(class_of(cz_value_get(root, "dtype")), "torch.float16");
        assert_string_equal(class_of(cz_value_get(root, "scaler")), "__main__.Scaler");
        assert_near(number_of(cz_value_get(cz_value_get(root, "scaler"), "scale")), 8, 0);
        assert_int_equal(cz_value_type_of(cz_value_get(root, "stage")), CZ_VALUE_OBJECT);
        assert_int_equal(cz_value_count(cz_value_get(root, "numpy")), 2);
        if (protocol >= 2)
            assert_near(number_of(cz_value_get(cz_value_get(root, "slots"), "start")), 9, 0);
        assert_null(cz_value_get(root, "absent"));
        cz_torch_close(file);
    }
}

static cz_torch_file *open_pickle(cz_string *pickle)
{
    return open_file(write_zip(pickle, NULL, 0));
}

static void a_call_is_kept_as_data(void **state)
{
    (void)state;
    cz_string pickle = {0};
    put(&pickle, "(cacme\nmake\n(Vone\ntR(Vone\niacme\nmake\n(cacme\nmake\nVone\nol.");
    cz_torch_file *file = open_pickle(&pickle);
    assert_int_equal(cz_value_count(cz_torch_root(file)), 3);
    for (size_t i = 0; i < 3; i++) {
        const cz_value *object = cz_value_item(cz_torch_root(file), i);
        assert_string_equal(class_of(object), "acme.make");
        assert_string_equal(cz_value_text(cz_value_item(cz_value_arguments(object), 0)), "one");
    }
    cz_torch_close(file);
}

static void only_utf8_without_a_nul_is_a_text(void **state)
{
    (void)state;
    cz_string pickle = {0};
    put(&pickle, "(\x8c\2\xc3\xa9\x8c\1\xc3\x8c\3x\0yX");
    put_number(&pickle, CZ_MIB, 4);
    put_bytes(&pickle, scratch_alloc(CZ_MIB, 1), CZ_MIB);
    put(&pickle, "K\7l.");
    cz_torch_file *file = open_pickle(&pickle);
    const cz_value *root = cz_torch_root(file);
    assert_string_equal(cz_value_text(cz_value_item(root, 0)), "\xc3\xa9");
    assert_null(cz_value_text(cz_value_item(root, 1)));
    assert_null(cz_value_text(cz_value_item(root, 2)));
    assert_int_equal(cz_value_type_of(cz_value_item(root, 3)), CZ_VALUE_OTHER);
    assert_near(number_of(cz_value_item(root, 4)), 7, 0);
    cz_torch_close(file);
}

/* What a call consumes is reused, unless the pickle fetches it later. */
static void a_consumed_value_can_be_fetched(void **state)
{
    (void)state;
    cz_string pickle = {0};
    put(&pickle, "(ctorch\nSize\nq\1K\2K\3\x86q\2\x85Rh\1K\4K\5\x86\x85Rh\2l.");
    cz_torch_file *file = open_pickle(&pickle);
    for (size_t i = 0; i < 3; i++) {
        cz_shape shape;
        assert_true(cz_value_shape(cz_value_item(cz_torch_root(file), i), &shape));
        assert_true(shape.n_dims == 2 && shape.dims[1] == (i == 1 ? 5 : 3));
    }
    cz_torch_close(file);
}

static void put_times(cz_string *pickle, const char *text, size_t count)
{
    for (size_t i = 0; i < count; i++)
        put_bytes(pickle, text, strlen(text));
}

static void refuse(cz_string *pickle, cz_status status, const char *cause)
{
    const char *path = write_zip(pickle, NULL, 0);
    cz_torch_file *file = NULL;
    assert_fails(cz_torch_open(cz_system_fs(), path, &file, &err), status, path, cause);
    assert_null(file);
}

static void malformed_pickles_are_explained(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"N", "cut short"},
        {"X\xff\xff\xff\x7f.", "cut short"},
        {"\xff.", "0xff is no opcode"},
        {".", "lacks its operands"},
        {"Nt.", "lacks its operands"},
        {"N(\x85.", "lacks its operands"},
        {"h\5.", "never stored"},
        {"j\xff\xff\xff\xff.", "never stored"},
        {"g-1\n.", "never stored"},
        {"I\n.", "number is missing"},
        {"I1x\n.", "number is malformed"},
        {"}(Nu.", "lacks its item"},
        {"NNa.", "cannot hold"},
        {"NNR.", "no tuple"},
        {"NN\x93.", "no text"},
        {"NQ.", "names no storage"},
        {"(Vstorage\nctorch\nFloatStorage\nV7\nVcpu\nK\1tQ.", "top/data/7, which is missing"},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        cz_string pickle = {0};
        put_times(&pickle, cases[i][0], 1);
        refuse(&pickle, CZ_ERR_FORMAT, cases[i][1]);
    }
}

static void nesting_has_a_limit(void **state)
{
    (void)state;
    cz_string pickle = {0};
    put_times(&pickle, "(", CZ_PICKLE_MAX_DEPTH);
    put(&pickle, "N");
    put_times(&pickle, "l", CZ_PICKLE_MAX_DEPTH);
    put(&pickle, ".");
    cz_torch_close(open_pickle(&pickle));

    const char *levels[] = {"(", "\x85", ")R"};
    for (size_t i = 0; i < CZ_LENGTH(levels); i++) {
        put(&pickle, "N");
        put_times(&pickle, levels[i], CZ_PICKLE_MAX_DEPTH + 2);
        put(&pickle, ".");
        refuse(&pickle, CZ_ERR_UNSUPPORTED, "limit of 1000 levels");
    }
}

static void bombs_stay_small(void **state)
{
    (void)state;
    cz_string pickle = {0};
    put(&pickle, "N");
    put_times(&pickle, "2\x86", 100); /* 2^100 leaves. */
    put(&pickle, ".");
    cz_torch_close(open_pickle(&pickle));

    put(&pickle, "c__builtin__\nlist\nq\1(");
    put_times(&pickle, "N", 10000);
    put(&pickle, "l\x85q\2(");
    put_times(&pickle, "h\1h\2R", 10000);
    put(&pickle, "l.");
    refuse(&pickle, CZ_ERR_UNSUPPORTED, "copy more than the limit");

    put(&pickle, "c");
    put_times(&pickle, "m", CZ_PICKLE_MAX_NAME_NBYTES);
    put(&pickle, "\nName\n.");
    refuse(&pickle, CZ_ERR_UNSUPPORTED, "longer than the limit");
}

static cz_status find_first(void *state, const char *key, size_t width, size_t numel,
                            size_t *record, cz_error *err)
{
    (void)state, (void)key, (void)width, (void)numel, (void)err;
    *record = 0;
    return CZ_OK;
}

/* Memoizes each part, as Python does. */
static void put_named_tensor(cz_string *pickle, size_t index)
{
    static const char *const parts[] = {"h\1((h\2h\3V7\n", "Vcuda:0\n", "K\6t", "QK\1K\2K\2\x86",
                                        "K\2K\1\x86",      "\x89h\4)R", "t",    "R"};
    assert_ok(cz_string_format(pickle, &err, "Vmodel.layers.%zu.self_attn.q_proj.weight\n", index));
    for (size_t i = 0; i < CZ_LENGTH(parts); i++) {
        put_times(pickle, parts[i], 1);
        put(pickle, "r");
        put_number(pickle, 5 + index * CZ_LENGTH(parts) + i, 4);
    }
    put(pickle, "s");
}

static void a_tensor_takes_little_memory(void **state)
{
    (void)state;
    const size_t n_tensors = 20000;
    cz_string pickle = {0};
    put(&pickle, "ctorch._utils\n_rebuild_tensor_v2\nq\1Vstorage\nq\2ctorch\nFloatStorage\nq\3"
                 "ccollections\nOrderedDict\nq\4}");
    for (size_t i = 0; i < n_tensors; i++)
        put_named_tensor(&pickle, i);
    put(&pickle, ".");
    const char *path = scratch_format("%s/bare", scratch_folder());
    write_file(path, pickle.data, pickle.length);

    cz_records records = {0};
    cz_arena arena = {0};
    const cz_value *root = NULL;
    size_t position = 0;
    assert_ok(cz_file_open(cz_system_fs(), path, &records.file, &err));
    assert_ok(cz_records_add(&records, &(cz_storage_record){.nbytes = pickle.length}, &err));
    assert_ok(cz_pickle_read(&records, 0, &position, &(cz_storage_finder){.find = find_first},
                             &arena, &root, &err));
    assert_int_equal(position, pickle.length);
    assert_int_equal(cz_value_count(root), n_tensors);
    assert_non_null(cz_value_item(root, n_tensors - 1)->layout);
    assert_in_range(arena.nbytes / n_tensors, 1, 200);
    cz_arena_clear(&arena);
    cz_records_clear(&records);
    free(pickle.data);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_protocol_gives_the_same_values),
        cmocka_unit_test(a_call_is_kept_as_data),
        cmocka_unit_test(only_utf8_without_a_nul_is_a_text),
        cmocka_unit_test(a_consumed_value_can_be_fetched),
        cmocka_unit_test(malformed_pickles_are_explained),
        cmocka_unit_test(nesting_has_a_limit),
        cmocka_unit_test(bombs_stay_small),
        cmocka_unit_test(a_tensor_takes_little_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
