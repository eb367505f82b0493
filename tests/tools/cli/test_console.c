#include <string.h>

#include "tests/support/support.h"
#include "tools/cli/console.h"

#define ERASE "\r\x1b[K"

static double now;
static char output[16384];

static double fake_clock(void)
{
    return now;
}

static cz_console open_console(bool terminal, size_t width)
{
    cz_console console = cz_console_start("tool");
    memset(output, 0, sizeof output);
    console.stream = fmemopen(output, sizeof output - 1, "w");
    console.terminal = terminal;
    console.width = width;
    console.clock = fake_clock;
    now = 0;
    return console;
}

static const char *close_console(cz_console *console)
{
    fclose(console->stream);
    return output;
}

static void report(cz_console *console, double seconds, double done, double total)
{
    now = seconds;
    const cz_log log = cz_console_log(console);
    log.progress(log.context, &(cz_progress){"training", "steps", done, total, "loss 3.2"});
}

static void every_line_of_a_fault_has_its_label(void **state)
{
    (void)state;
    cz_console console = open_console(false, 0);
    const cz_log log = cz_console_log(&console);
    log.message(log.context, CZ_LOG_INFO, "hello");
    cz_console_message(&console, CZ_LOG_WARNING, "%d%%", 5);
    cz_console_error(&console, "one\ntwo:\n  command");
    assert_string_equal(
        close_console(&console),
        "hello\ntool: warning: 5%\ntool: error: one\ntool: error: two:\n  command\n");
}

static void text_cannot_steer_the_terminal(void **state)
{
    (void)state;
    cz_console console = open_console(true, 80);
    cz_console_message(&console, CZ_LOG_INFO, "%s",
                       "\x1b[2J\r\n\x7f \xc2\x9b \xe2\x80\xae\xe2\x80\xac é語🙂 \xff\xe8\xaa");
    assert_string_equal(close_console(&console), "\\x1b[2J\\x0d\\n\\x7f \\xc2\\x9b \\xe2\\x80\\xae"
                                                 "\\xe2\\x80\\xac é語🙂 \\xff\\xe8\\xaa\n");
}

static void a_silent_console_shows_nothing(void **state)
{
    (void)state;
    cz_console console = open_console(true, 80);
    console.silent = true;
    report(&console, 0, 1, 1);
    cz_console_message(&console, CZ_LOG_WARNING, "a");
    cz_console_error(&console, "b");
    assert_string_equal(close_console(&console), "");
}

static void plain_progress_is_rare_and_counts_from_a_resume(void **state)
{
    (void)state;
    cz_console console = open_console(false, 0);
    for (int step = 60; step <= 100; step++)
        report(&console, 2.0 * step, step, 100);
    report(&console, 300, 100, 100);
    assert_string_equal(close_console(&console),
                        "training: 75/100 steps, 0.50 steps/s, 0:50 left, loss 3.2\n"
                        "training: 90/100 steps, 0.50 steps/s, 0:20 left, loss 3.2\n"
                        "training: 100/100 steps, 0.50 steps/s, loss 3.2\n");
}

static void bytes_are_shown_in_units(void **state)
{
    (void)state;
    cz_console console = open_console(false, 0);
    cz_console_progress(&console, &(cz_progress){.job = "a.bin", .total = 0x1p34});
    now = 32;
    cz_console_progress(&console, &(cz_progress){.job = "a.bin", .done = 0x1p26, .total = 0x1p34});
    assert_string_equal(close_console(&console),
                        "a.bin: 64.0 MiB of 16.0 GiB, 2.0 MiB/s, 2:16:00 left\n");
}

static void messages_go_above_the_bar(void **state)
{
    (void)state;
    const char *bar = "training:  50% [######......] 5/10 steps, 0.50 steps/s, 0:10 left, loss 3.2";
    cz_console console = open_console(true, strlen(bar) + 1);
    report(&console, 0, 0, 10);
    report(&console, 10, 5, 10);
    report(&console, 10.01, 6, 10);
    cz_console_message(&console, CZ_LOG_INFO, "saved");
    cz_console_error(&console, "full");
    assert_contains(close_console(&console),
                    scratch_format(ERASE "%s" ERASE "saved\n%s\ntool: error: full\n", bar, bar));
}

static void the_bar_never_wraps(void **state)
{
    (void)state;
    for (size_t width = 2; width < 300; width++) {
        cz_console console = open_console(true, width);
        report(&console, 0, 0, 10);
        report(&console, 1, 10, 10);
        const char *last = strrchr(close_console(&console), '\r');
        assert_in_range(strlen(last), strlen(ERASE "\n"), strlen(ERASE) + width);
        assert_int_equal(last[strlen(last) - 1], '\n');
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_line_of_a_fault_has_its_label),
        cmocka_unit_test(text_cannot_steer_the_terminal),
        cmocka_unit_test(a_silent_console_shows_nothing),
        cmocka_unit_test(plain_progress_is_rare_and_counts_from_a_resume),
        cmocka_unit_test(bytes_are_shown_in_units),
        cmocka_unit_test(messages_go_above_the_bar),
        cmocka_unit_test(the_bar_never_wraps),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
