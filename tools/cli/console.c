#include "tools/cli/console.h"

#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "core/encoding.h"
#include "core/numbers.h"
#include "core/system.h"
#include "core/text.h"

#define REDRAW_SECONDS 0.1
#define PLAIN_LINE_SECONDS 30
#define DEFAULT_WIDTH 80
#define MAX_WIDTH 240
#define MIN_BAR_COLUMNS 8
#define MAX_BAR_COLUMNS 30
#define MAX_SECONDS_SHOWN 1e8

static const char erase_line[] = "\r\x1b[K";

/* One line of output. What does not fit is cut off. */
typedef struct line {
    char text[8192];
    size_t length;
} line;

__attribute__((format(printf, 2, 3))) static void add(line *l, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(l->text + l->length, sizeof l->text - l->length, format, args);
    va_end(args);
    l->length += strlen(l->text + l->length);
}

/* The length of the UTF-8 character at `bytes`, or 0 if it is broken or a control character. */
static size_t printable_nbytes(const char *bytes)
{
    uint32_t code;
    const size_t nbytes = cz_first_character(bytes, &code);
    const bool is_control = code < ' ' || (code >= 0x7f && code < 0xa0);
    const bool reorders = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
    return is_control || reorders ? 0 : nbytes;
}

static void add_harmless(line *l, const char *text, size_t nbytes)
{
    for (size_t i = 0; i < nbytes;) {
        const size_t length = printable_nbytes(text + i);
        if (length > 0)
            add(l, "%.*s", (int)length, text + i);
        else if (text[i] == '\n' || text[i] == '\t')
            add(l, "\\%c", text[i] == '\n' ? 'n' : 't');
        else
            add(l, "\\x%02x", (unsigned char)text[i]);
        i += cz_max(length, 1);
    }
}

size_t cz_print_harmless(FILE *stream, const char *text)
{
    line l;
    l.length = 0;
    l.text[0] = '\0';
    add_harmless(&l, text, strlen(text));
    fputs(l.text, stream);
    size_t n_columns = 0;
    for (size_t i = 0; i < l.length; i++)
        n_columns += (l.text[i] & 0xc0) != 0x80;
    return n_columns;
}

/* Writes a whole line above the bar, if there is one. */
static void write_line(cz_console *console, const char *text)
{
    const char *bar = console->job.bar;
    fprintf(console->stream, "%s%s\n%s", *bar ? erase_line : "", text, bar);
    fflush(console->stream);
}

static void write_labelled(cz_console *console, const char *label, const char *text)
{
    const char *start = text;
    do {
        const size_t length = strcspn(text, "\n");
        line l = {0};
        if (text == start || !cz_starts_with(text, "  "))
            add(&l, "%s: %s: ", console->program, label);
        add_harmless(&l, text, length);
        write_line(console, l.text);
        text += length + (text[length] == '\n');
    } while (*text);
}

static void show_message(void *context, cz_log_level level, const char *text)
{
    cz_console *console = context;
    if (console->silent)
        return;
    if (level == CZ_LOG_WARNING) {
        write_labelled(console, "warning", text);
        return;
    }
    line l = {0};
    add_harmless(&l, text, strlen(text));
    write_line(console, l.text);
}

void cz_console_message(cz_console *console, cz_log_level level, const char *format, ...)
{
    line l;
    va_list args;
    va_start(args, format);
    vsnprintf(l.text, sizeof l.text, format, args);
    va_end(args);
    show_message(console, level, l.text);
}

void cz_console_error(cz_console *console, const char *text)
{
    cz_console_finish(console);
    if (!console->silent)
        write_labelled(console, "error", text);
}

void cz_console_finish(cz_console *console)
{
    if (*console->job.bar) {
        fputc('\n', console->stream);
        fflush(console->stream);
    }
    *console->job.bar = '\0';
}

static void add_rate(line *l, const char *unit, double rate)
{
    if (unit)
        add(l, ", %.*f %s/s", rate >= 100 ? 0 : rate >= 0.1 ? 2 : 4, rate, unit);
    else
        add(l, ", %s/s", cz_bytes_text(rate).text);
}

static void add_time_left(line *l, double seconds)
{
    const long whole = lround(fmin(seconds, MAX_SECONDS_SHOWN));
    if (whole >= 3600)
        add(l, ", %ld:%02ld:%02ld left", whole / 3600, whole / 60 % 60, whole % 60);
    else
        add(l, ", %ld:%02ld left", whole / 60, whole % 60);
}

/* "12/30 steps, 0.85 steps/s, 0:21 left, loss 3.214" */
static void add_figures(line *l, const cz_console *console, const cz_progress *progress, double now)
{
    const bool has_total = progress->total > 0;
    if (progress->unit && has_total)
        add(l, "%.0f/%.0f %s", progress->done, progress->total, progress->unit);
    else if (progress->unit)
        add(l, "%.0f %s", progress->done, progress->unit);
    else
        add(l, "%s%s%s", cz_bytes_text(progress->done).text, has_total ? " of " : "",
            has_total ? cz_bytes_text(progress->total).text : "");

    const double seconds = now - console->job.start_time;
    const double rate = seconds > 0 ? (progress->done - console->job.start_done) / seconds : 0;
    if (rate > 0)
        add_rate(l, progress->unit, rate);
    if (rate > 0 && progress->done < progress->total)
        add_time_left(l, (progress->total - progress->done) / rate);
    if (progress->note && *progress->note) {
        add(l, ", ");
        add_harmless(l, progress->note, strlen(progress->note));
    }
}

static size_t terminal_width(const cz_console *console)
{
    struct winsize size = {0};
    if (console->width > 0)
        return console->width;
    if (ioctl(fileno(console->stream), TIOCGWINSZ, &size) != 0 || size.ws_col == 0)
        return DEFAULT_WIDTH;
    return size.ws_col;
}

/* No character takes more columns than bytes, so lengths in bytes keep the bar on its line. */
static void draw_bar(cz_console *console, const cz_progress *progress, line *l, const line *figures)
{
    /* Writing to the last column would wrap. */
    const size_t width = cz_max(1, cz_min(terminal_width(console), MAX_WIDTH) - 1);
    if (progress->total > 0) {
        const double fraction = fmin(1, fmax(0, progress->done / progress->total));
        add(l, "%3.0f%% ", floor(100 * fraction));
        const size_t used = l->length + figures->length + strlen("[] ");
        if (used + MIN_BAR_COLUMNS <= width) {
            const size_t n_columns = cz_min(width - used, MAX_BAR_COLUMNS);
            add(l, "[");
            for (size_t i = 0; i < n_columns; i++)
                add(l, "%c", (double)(i + 1) <= fraction * (double)n_columns ? '#' : '.');
            add(l, "] ");
        }
    }
    add(l, "%s", figures->text);
    size_t length = cz_min(l->length, width);
    while (length > 0 && (l->text[length] & 0xc0) == 0x80)
        length--;
    snprintf(console->job.bar, sizeof console->job.bar, "%.*s", (int)length, l->text);
    fprintf(console->stream, "%s%s", erase_line, console->job.bar);
    fflush(console->stream);
}

/* Notes the report, and says whether it is worth showing. */
static bool is_due(cz_console *console, const cz_progress *progress, bool over, double now)
{
    const bool is_new =
        strncmp(console->job.name, progress->job, sizeof console->job.name - 1) != 0 ||
        progress->done < console->job.done;
    const bool has_moved = is_new || progress->done > console->job.done;
    console->job.done = progress->done;
    if (is_new) {
        snprintf(console->job.name, sizeof console->job.name, "%s", progress->job);
        console->job.start_time = now;
        console->job.start_done = progress->done;
        console->job.shown_time = now;
    }
    if (over)
        return has_moved || *console->job.bar;
    if (console->terminal)
        return is_new || now - console->job.shown_time >= REDRAW_SECONDS;
    return now - console->job.shown_time >= PLAIN_LINE_SECONDS;
}

void cz_console_progress(cz_console *console, const cz_progress *progress)
{
    const double now = console->clock();
    const bool over = progress->total > 0 && progress->done >= progress->total;
    if (console->silent || !is_due(console, progress, over, now))
        return;
    console->job.shown_time = now;

    line l = {0};
    line figures = {0};
    add_harmless(&l, progress->job, strlen(progress->job));
    add(&l, ": ");
    add_figures(&figures, console, progress, now);
    if (console->terminal) {
        draw_bar(console, progress, &l, &figures);
    } else {
        add(&l, "%s", figures.text);
        write_line(console, l.text);
    }
    if (over)
        cz_console_finish(console);
}

static void show_progress(void *context, const cz_progress *progress)
{
    cz_console_progress(context, progress);
}

cz_console cz_console_start(const char *program)
{
    const char *type = getenv("TERM");
    return (cz_console){
        .program = program,
        .stream = stderr,
        .terminal = isatty(STDERR_FILENO) && !(type && strcmp(type, "dumb") == 0),
        .clock = cz_seconds,
    };
}

cz_log cz_console_log(cz_console *console)
{
    return (cz_log){.context = console, .message = show_message, .progress = show_progress};
}
