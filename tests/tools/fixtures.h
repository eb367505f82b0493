/* Paths of the checkpoints that the tools are tested on, and copies of them to change. */
#ifndef CZ_TESTS_TOOLS_FIXTURES_H
#define CZ_TESTS_TOOLS_FIXTURES_H

#include "core/folders.h"
#include "tests/support/programs.h"
#include "tests/support/support.h"

static inline const char *in(const char *dir, const char *name)
{
    return scratch_format("%s/%s", dir, name);
}

static inline const char *deepspeed_case(const char *name, const char *file)
{
    return scratch_format(TEST_SOURCE_DIR "/tests/ckpt/formats/deepspeed/cases/%s/%s", name, file);
}

static inline void copy_tree(const char *from, const char *to)
{
    if (!cz_is_folder(cz_system_fs(), from)) {
        size_t nbytes = 0;
        const char *bytes = read_file(from, &nbytes);
        write_file(to, bytes, nbytes);
        return;
    }
    cz_names names = {0};
    assert_ok(cz_make_folders(cz_system_fs(), to, &err));
    assert_ok(cz_list_folder(cz_system_fs(), from, &names, &err));
    for (size_t i = 0; i < names.count; i++)
        copy_tree(in(from, names.names[i]), in(to, names.names[i]));
    cz_names_clear(&names);
}

static inline const char *copy_of(const char *path)
{
    const char *copy = in(scratch_folder(), cz_base_name(path));
    copy_tree(path, copy);
    return copy;
}

static inline void assert_equal_weights(const char *a, const char *b)
{
    run_command(COMMAND("zero_ckpt", "diff", a, b), 0);
}

#endif
