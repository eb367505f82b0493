#include "tests/e2e/running.h"

#include <stdio.h>
#include <string.h>
#include <time.h>

#include "core/folders.h"
#include "core/system.h"
#include "tests/support/support.h"

#define LIMIT_SECONDS 240

const char *text_of_rows(int n_rows)
{
    const char *path = scratch_file("tides.txt", "");
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    for (int i = 0; i < n_rows; i++)
        fprintf(file, "Tide %d at %05d\n", i % 7, i * 37 % 10000);
    assert_int_equal(fclose(file), 0);
    return path;
}

command endless_run(const char *out)
{
    static const char tokenizer[] = TEST_SOURCE_DIR "/tools/demo/small-model";
    const char *config = scratch_file(
        "tiny.json", "{\"model_type\": \"gpt2\", \"vocab_size\": 257, \"n_positions\": 16,"
                     " \"n_embd\": 16, \"n_head\": 2, \"n_layer\": 2}");
    return COMMAND("zero_train", "--config_name", config, "--tokenizer_name", tokenizer,
                   "--train_file", text_of_rows(21), "--output_dir", out, "--learning_rate", "1e-3",
                   "--per_device_train_batch_size", "4", "--max_steps", "100000000",
                   "--lr_scheduler_type", "constant", "--logging_steps", "1", "--save_steps",
                   "100000000", "--resume_from_checkpoint", "auto");
}

const char *path_in(const char *dir, const char *name)
{
    return scratch_format("%s/%s", dir, name);
}

size_t lines_in(const char *dir, const char *name)
{
    FILE *file = fopen(path_in(dir, name), "re");
    size_t count = 0;
    for (int byte; file && (byte = getc(file)) != EOF;)
        count += byte == '\n';
    if (file)
        fclose(file);
    return count;
}

/* For files that may vanish or change, and those of /proc. Returns the bytes read. */
static size_t read_start(const char *path, char *text, size_t capacity)
{
    FILE *file = fopen(path, "re");
    const size_t nbytes = file ? fread(text, 1, capacity - 1, file) : 0;
    text[nbytes] = '\0';
    if (file)
        fclose(file);
    return nbytes;
}

size_t latest_step(const char *dir)
{
    char tag[64];
    read_start(path_in(dir, "latest"), tag, sizeof tag);
    return strtoull(tag + strcspn(tag, "0123456789"), NULL, 10);
}

static char read_stat(pid_t pid, pid_t *parent)
{
    char text[256];
    read_start(scratch_format("/proc/%d/stat", pid), text, sizeof text);
    const char *name_end = strrchr(text, ')');
    if (!name_end || name_end[2] == 'Z' || name_end[2] == 'X')
        return 0;
    *parent = (pid_t)strtol(name_end + 3, NULL, 10);
    return name_end[2];
}

char state_of(pid_t pid)
{
    pid_t parent = 0;
    return read_stat(pid, &parent);
}

void wait_a_moment(waiting *w)
{
    w->start = w->start > 0 ? w->start : cz_seconds();
    if (w->pid != 0 && state_of(w->pid) == 0)
        test_fail("the run ended before it should have");
    if (cz_seconds() - w->start > LIMIT_SECONDS)
        test_fail("waited in vain for %d seconds", LIMIT_SECONDS);
    nanosleep(&(struct timespec){.tv_nsec = 5000000}, NULL);
}

void wait_for_steps(process p, const char *out, size_t n_steps)
{
    waiting w = {0};
    while (lines_in(out, "metrics.jsonl") < n_steps) {
        if (state_of(p.pid) == 0)
            test_fail("the run ended early: %s", finish_command(p, ANY_STATUS).err);
        wait_a_moment(&w);
    }
}

static bool has_variable(pid_t pid, const char *assignment)
{
    static char text[1 << 20];
    const size_t nbytes = read_start(scratch_format("/proc/%d/environ", pid), text, sizeof text);
    return memmem(text, nbytes, assignment, strlen(assignment) + 1) != NULL;
}

/* The child of `parent` that has this in its environment, or with NULL any. */
static pid_t find_child(pid_t parent, const char *assignment)
{
    cz_names names = {0};
    pid_t found = 0;
    assert_ok(cz_list_folder(cz_system_fs(), "/proc", &names, &err));
    for (size_t i = 0; i < names.count && found == 0; i++) {
        const pid_t pid = (pid_t)strtol(names.names[i], NULL, 10);
        pid_t its_parent = 0;
        if (pid > 0 && read_stat(pid, &its_parent) != 0 && its_parent == parent &&
            (!assignment || has_variable(pid, assignment)))
            found = pid;
    }
    cz_names_clear(&names);
    if (found == 0)
        test_fail("process %d has no such child", parent);
    return found;
}

family family_of(process p)
{
    const pid_t mpirun = find_child(p.pid, NULL);
    return (family){mpirun,
                    {find_child(mpirun, "OMPI_COMM_WORLD_RANK=0"),
                     find_child(mpirun, "OMPI_COMM_WORLD_RANK=1")}};
}

bool has_ended(family f)
{
    return !state_of(f.mpirun) && !state_of(f.ranks[0]) && !state_of(f.ranks[1]);
}
