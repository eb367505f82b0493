/* What a program tells its user on stderr: messages, warnings, errors and progress.
 * Control characters and broken UTF-8 in any text are shown as escapes, such as \x1b. */
#ifndef CZ_TOOLS_CLI_CONSOLE_H
#define CZ_TOOLS_CLI_CONSOLE_H

#include <stdbool.h>
#include <stdio.h>

#include "train/log.h"

typedef struct cz_console {
    /* The caller may change these after cz_console_start(). */
    const char *program;
    FILE *stream;
    bool silent;   /* Show nothing at all, as on every rank but the first. */
    bool terminal; /* Redraw a bar in place, rather than write a plain line now and then. */
    size_t width;  /* In columns. 0: ask the terminal. */
    double (*clock)(void);

    /* The job in progress. */
    struct {
        char name[128]; /* Empty if there is none. */
        double start_time;
        double start_done; /* A resumed job does not start from 0. */
        double done;
        double shown_time;
        char bar[1024]; /* What is on the terminal's last line; empty if nothing is. */
    } job;
} cz_console;

/* A console on stderr, in terminal mode if that is one. It needs no release. */
cz_console cz_console_start(const char *program);

/* A log that writes to the console, which must outlive the log and not move. */
cz_log cz_console_log(cz_console *console);

/* Each line of a warning or an error starts with "PROGRAM: warning: " or "PROGRAM: error: ",
 * except for later lines that are indented, so that a command can be pasted as it stands. */
void cz_console_message(cz_console *console, cz_log_level level, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void cz_console_error(cz_console *console, const char *text);

/* Call it as often as is convenient. Rate and time left count from a job's first report, so make
 * one before the work starts. A `total` of 0 or less means that it is unknown. */
void cz_console_progress(cz_console *console, const cz_progress *progress);

/* Writes a text with the same escapes to any stream, and returns about how many columns it took. */
size_t cz_print_harmless(FILE *stream, const char *text);

/* Ends the line of an unfinished bar, as before a program exits or writes to stdout. */
void cz_console_finish(cz_console *console);

#endif
