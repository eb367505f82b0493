/* Acting on a zero_train that is under way. Each wait is for a condition, and fails the test only
 * after minutes. */
#ifndef CZ_TESTS_E2E_RUNNING_H
#define CZ_TESTS_E2E_RUNNING_H

#include <stdbool.h>

#include "tests/support/programs.h"

/* A tiny model with dropout, on shuffled text, that logs each step and would go on for days. Its
 * rate is constant, so --max_steps changes nothing but the end. */
command endless_run(const char *out);
/* A text file of about `n_rows` rows for it. */
const char *text_of_rows(int n_rows);

const char *path_in(const char *dir, const char *name);
size_t lines_in(const char *dir, const char *name); /* 0 if there is no such file. */
size_t latest_step(const char *dir);                /* 0 if there is no tag. */

/* `while (!condition) wait_a_moment(&w);`, from a zeroed `w`. It fails if `pid` has ended. */
typedef struct waiting {
    pid_t pid; /* A child, or 0. */
    double start;
} waiting;

void wait_a_moment(waiting *w);
void wait_for_steps(process p, const char *out, size_t n_steps);

/* The letter of /proc/PID/stat, such as 'T' for stopped, or 0 if the process has ended. */
char state_of(pid_t pid);

/* The processes of a run with --nproc 2 that has begun to train. */
typedef struct family {
    pid_t mpirun;
    pid_t ranks[2];
} family;

family family_of(process p);
bool has_ended(family f);

#endif
