#include <string.h>
#include <unistd.h>

#include "ckpt/formats/native/manifest.h"
#include "ckpt/hf/folder/model_files.h"
#include "core/crc.h"
#include "tests/support/support.h"

static char *put(const char *dir, const char *name, const char *text)
{
    char *path = scratch_format("%s/%s", dir, name);
    write_file(path, text, strlen(text));
    return path;
}

static cz_ckpt new_ckpt(cz_ckpt_format format)
{
    char *dir = scratch_format("%s", scratch_folder());
    return (cz_ckpt){.fs = cz_system_fs(), .format = format, .dir = dir, .files_dir = dir};
}

/* Each file with its text, and then the warnings. Or else the error. */
static const char *gather(const cz_ckpt *ckpt, const char *base)
{
    cz_assembly assembly = {0};
    cz_model_files files = {0};
    cz_error err;
    const char *text = "";
    if (cz_model_files_read(ckpt, base, CZ_BF16, &assembly, &files, &err) != CZ_OK) {
        cz_model_files_clear(&files);
        cz_assembly_clear(&assembly);
        return scratch_format("failed: %s", err.message);
    }
    for (const cz_attachment *file = files.files; file && file < files.files + files.count; file++)
        text = scratch_format("%s%s=%s;", text, file->name, (const char *)file->data);
    for (size_t i = 0; i < assembly.warnings.count; i++)
        text = scratch_format("%s[%s]", text, assembly.warnings.names[i]);
    cz_model_files_clear(&files);
    cz_assembly_clear(&assembly);
    return text;
}

static void a_tokenizer_comes_from_one_folder(void **state)
{
    (void)state;
    const cz_ckpt ckpt = new_ckpt(CZ_CKPT_DEEPSPEED);
    const char *base = scratch_folder();
    assert_contains(gather(&ckpt, NULL), "[there is no config.json");
    assert_ok(cz_make_folders(ckpt.fs, scratch_format("%s/additional_chat_templates", base), &err));
    put(base, "config.json", "{\"torch_dtype\": \"float16\"}");
    put(base, "tokenizer.json", "base");
    put(base, "additional_chat_templates/tools.jinja", "t");
    assert_contains(gather(&ckpt, base), "\"torch_dtype\": \"bfloat16\"\n}\n;tokenizer.json=base;"
                                         "additional_chat_templates/tools.jinja=t;");
    put(ckpt.dir, "tokenizer.model", "own");
    assert_true(cz_ends_with(gather(&ckpt, base), "}\n;tokenizer.model=own;"));
}

static void only_what_verifies_is_copied(void **state)
{
    (void)state;
    cz_ckpt ckpt = new_ckpt(CZ_CKPT_NATIVE);
    const cz_manifest_file saved[] = {{"vocab.json", 1, cz_crc32(0, "v", 1)},
                                      {"merges.txt", 1, cz_crc32(0, "m", 1)}};
    ckpt.files = saved;
    ckpt.n_files = CZ_LENGTH(saved);
    put(ckpt.dir, "vocab.json", "v");
    assert_contains(gather(&ckpt, NULL), "merges.txt is missing");
    put(ckpt.dir, "merges.txt", "m");
    assert_contains(gather(&ckpt, NULL), "vocab.json=v;merges.txt=m;");
    put(ckpt.dir, "merges.txt", "n");
    assert_contains(gather(&ckpt, NULL), "merges.txt is missing or damaged");
    assert_contains(gather(&ckpt, NULL), "failed");
    put(ckpt.dir, "merges.txt", "m");
    put(ckpt.dir, "config.json", "{}");
    assert_contains(gather(&ckpt, NULL), "[there is no config.json");
}

static void links_lead_only_into_a_hub_cache(void **state)
{
    (void)state;
    const cz_ckpt ckpt = new_ckpt(CZ_CKPT_DEEPSPEED);
    const char *cache = scratch_folder();
    const char *snapshot = scratch_format("%s/snapshots/1", cache);
    assert_ok(cz_make_folders(ckpt.fs, snapshot, &err));
    assert_ok(cz_make_folders(ckpt.fs, scratch_format("%s/blobs", cache), &err));
    const char *blob = put(cache, "blobs/a", "v");
    assert_int_equal(symlink("../../blobs/a", scratch_format("%s/vocab.txt", snapshot)), 0);
    assert_contains(gather(&ckpt, snapshot), "vocab.txt=v;");
    assert_int_equal(symlink(blob, scratch_format("%s/vocab.txt", ckpt.dir)), 0);
    assert_contains(gather(&ckpt, NULL), "vocab.txt is a link out of its folder");
    assert_contains(gather(&ckpt, NULL), "failed");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_tokenizer_comes_from_one_folder),
        cmocka_unit_test(only_what_verifies_is_copied),
        cmocka_unit_test(links_lead_only_into_a_hub_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
