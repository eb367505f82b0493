#include "train/output/picture.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "core/encoding.h"
#include "core/numbers.h"
#include "train/output/axis.h"

#define WIDTH 960
#define HEIGHT 640
#define MARGIN 28
#define LABELS_WIDTH 44 /* Left of each plot. */
#define MAX_NAME_NBYTES 64
#define MAX_DOTTED_POINTS 40
#define FEW_POINTS 3

#define INK "#1f2937"
#define FAINT "#6b7280"
#define GRID "#e5e7eb"
#define ALARM "#dc2626"

static const char *const colors[CZ_N_SERIES] = {
    [CZ_SERIES_LOSS] = "#2563eb", [CZ_SERIES_EVAL_LOSS] = "#ea7c0c", [CZ_SERIES_NORM] = "#7c3aed",
    [CZ_SERIES_RATE] = "#0d9488", [CZ_SERIES_SPEED] = "#475569",
};

/* Once appending has failed, `status` says so and nothing more is appended. */
typedef struct canvas {
    const cz_history *history;
    size_t n_steps; /* At the right edge of each plot. */
    cz_string *svg;
    cz_status status;
    cz_error *err;
} canvas;

typedef struct plot {
    const char *title;
    cz_series_kind kind;
    bool starts_at_zero;
    double left;
    double top;
    double width;
    double height;
    cz_axis steps;
    cz_axis values;
} plot;

__attribute__((format(printf, 2, 3))) static void put(canvas *c, const char *format, ...)
{
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (c->status == CZ_OK)
        c->status = cz_string_append(c->svg, text, strlen(text), c->err);
}

/* A user's text, of which a long one shows its end. What XML cannot hold becomes U+FFFD. */
static void put_name(canvas *c, const char *text)
{
    if (strlen(text) > MAX_NAME_NBYTES) {
        put(c, "&#8230;");
        text += strlen(text) - MAX_NAME_NBYTES;
        while ((*text & 0xc0) == 0x80)
            text++;
    }
    while (*text) {
        uint32_t character = 0;
        const size_t nbytes = cz_first_character(text, &character);
        if (nbytes == 0 || character < ' ' || character == 0xfffe || character == 0xffff)
            put(c, "&#65533;");
        else if (character > '~' || strchr("<>&", (int)character))
            put(c, "&#%u;", character);
        else
            put(c, "%c", *text);
        text += cz_max(nbytes, 1);
    }
}

static double x_of(const plot *p, double step)
{
    return p->left + p->width * cz_axis_position(&p->steps, step);
}

static double y_of(const plot *p, double value)
{
    return p->top + p->height * (1 - cz_axis_position(&p->values, value));
}

static void widen_range(const cz_series *curve, double *low, double *high)
{
    for (size_t i = 0; i < curve->count; i++) {
        *low = fmin(*low, curve->points[i].low);
        *high = fmax(*high, curve->points[i].high);
    }
}

static void choose_axes(const canvas *c, plot *p)
{
    double low = p->starts_at_zero ? 0 : NAN;
    double high = low;
    widen_range(&c->history->curves[p->kind], &low, &high);
    if (p->kind == CZ_SERIES_LOSS)
        widen_range(&c->history->curves[CZ_SERIES_EVAL_LOSS], &low, &high);
    const size_t max_gaps = (size_t)(p->height / 26);
    p->values = isnan(low) ? cz_axis_of_values(0, 1, 1) : cz_axis_of_values(low, high, max_gaps);
    p->steps = cz_axis_of_steps(c->n_steps, (size_t)fmin(p->width / 44, 10));
}

static void draw_axes(canvas *c, const plot *p)
{
    put(c, "<g font-size=\"11\" fill=\"" FAINT "\" text-anchor=\"end\">\n");
    for (size_t i = 0; i < p->values.n_ticks; i++) {
        const double value = cz_axis_tick(&p->values, i);
        const double y = y_of(p, value);
        put(c, "<path d=\"M%g %.1fh%g\" stroke=\"%s\"/>", p->left, y, p->width,
            i == 0 ? "#9ca3af" : GRID);
        put(c, "<text x=\"%g\" y=\"%.1f\">%s</text>\n", p->left - 8, y + 4,
            cz_axis_number(value, 4).text);
    }
    for (size_t i = 0; i < p->steps.n_ticks; i++) {
        const double step = cz_axis_tick(&p->steps, i);
        put(c, "<text x=\"%.1f\" y=\"%g\" text-anchor=\"middle\">%s</text>\n", x_of(p, step),
            p->top + p->height + 18, cz_axis_number(step, 4).text);
    }
    put(c, "</g>\n");
}

/* A line through the means of `count` points with finite values, on a band from low to high. */
static void draw_stretch(canvas *c, const plot *p, cz_series_kind kind,
                         const cz_series_point *points, size_t count)
{
    const cz_series *curve = &c->history->curves[kind];
    if (curve->n_merges > 0) {
        put(c, "<polygon fill=\"%s\" fill-opacity=\".16\" points=\"", colors[kind]);
        for (size_t i = 0; i < count; i++)
            put(c, "%.1f,%.1f ", x_of(p, points[i].step), y_of(p, points[i].high));
        for (size_t i = count; i-- > 0;)
            put(c, "%.1f,%.1f ", x_of(p, points[i].step), y_of(p, points[i].low));
        put(c, "\"/>\n");
    }
    put(c, "<polyline fill=\"none\" stroke=\"%s\" stroke-width=\"%g\" points=\"", colors[kind],
        p->kind == CZ_SERIES_LOSS ? 1.8 : 1.4);
    for (size_t i = 0; i < count; i++)
        put(c, "%.1f,%.1f ", x_of(p, points[i].step), y_of(p, points[i].mean));
    put(c, "\"/>\n");

    const size_t max_dots = kind == CZ_SERIES_EVAL_LOSS ? MAX_DOTTED_POINTS : FEW_POINTS;
    for (size_t i = 0; i < count && (count == 1 || curve->count <= max_dots); i++)
        put(c, "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"3\" fill=\"%s\"/>\n", x_of(p, points[i].step),
            y_of(p, points[i].mean), colors[kind]);
}

/* The line breaks where no value is finite. A cross at the top marks any that is not. */
static void draw_curve(canvas *c, const plot *p, cz_series_kind kind)
{
    const cz_series *curve = &c->history->curves[kind];
    for (size_t begin = 0, end = 0; begin < curve->count; begin = ++end) {
        while (end < curve->count && curve->points[end].n_finite > 0)
            end++;
        if (end > begin)
            draw_stretch(c, p, kind, curve->points + begin, end - begin);
    }
    for (size_t i = 0; i < curve->count; i++) {
        const cz_series_point *point = &curve->points[i];
        if (point->n_finite < point->n_lines)
            put(c, "<path d=\"M%.1f %gl6 6m0-6l-6 6\" stroke=\"" ALARM "\"/>\n",
                x_of(p, point->step) - 3, p->top - 3);
    }
}

static void draw_skips(canvas *c, const plot *p)
{
    const cz_series *skips = &c->history->curves[CZ_SERIES_SKIPS];
    for (size_t i = 0; i < skips->count; i++) {
        if (skips->points[i].high > 0)
            put(c, "<path d=\"M%.1f %gv-9\" stroke=\"" ALARM "\"/>\n",
                x_of(p, skips->points[i].step), p->top + p->height);
    }
}

/* Part of a text: the curve's last value, in the curve's color. */
static void put_last(canvas *c, cz_series_kind kind, const char *name)
{
    const cz_series *curve = &c->history->curves[kind];
    if (curve->count > 0)
        put(c, "<tspan dx=\"16\" fill=\"%s\">%s%s</tspan>", colors[kind], name,
            isnan(curve->last) ? "not finite" : cz_axis_number(curve->last, 4).text);
}

static void draw_plot(canvas *c, plot p)
{
    const bool is_loss = p.kind == CZ_SERIES_LOSS;
    choose_axes(c, &p);
    put(c, "<text x=\"%g\" y=\"%g\"><tspan font-weight=\"600\">%s</tspan>", p.left - LABELS_WIDTH,
        p.top - 18, p.title);
    put_last(c, p.kind, is_loss ? "training " : "");
    if (is_loss)
        put_last(c, CZ_SERIES_EVAL_LOSS, "evaluation ");
    put(c, "</text>\n");
    draw_axes(c, &p);
    draw_curve(c, &p, p.kind);
    if (is_loss) {
        draw_curve(c, &p, CZ_SERIES_EVAL_LOSS);
        draw_skips(c, &p);
    }
}

static void draw_heading(canvas *c, const cz_picture_caption *caption)
{
    put(c, "<text x=\"%d\" y=\"42\" font-size=\"19\" font-weight=\"600\">", MARGIN);
    put_name(c, caption->model);
    put(c, "</text>\n<text x=\"%d\" y=\"64\" fill=\"" FAINT "\">", MARGIN);
    put_name(c, caption->data);
    put(c, " &#183; step %s of %s &#183; epoch %.3g</text>\n",
        cz_count_text(c->history->n_steps).text, cz_count_text(c->n_steps).text, c->history->epoch);
}

static bool has_non_finite(const cz_history *history)
{
    for (const cz_series *curve = history->curves; curve < history->curves + CZ_N_SERIES; curve++) {
        for (size_t i = 0; i < curve->count; i++) {
            if (curve->points[i].n_finite < curve->points[i].n_lines)
                return true;
        }
    }
    return false;
}

static void draw_footnote(canvas *c)
{
    const cz_history *history = c->history;
    const cz_series *loss = &history->curves[CZ_SERIES_LOSS];
    put(c,
        "<text x=\"%d\" y=\"%d\" font-size=\"11\" fill=\"" FAINT
        "\">The horizontal axes count steps.",
        MARGIN, HEIGHT - 20);
    if (loss->n_merges > 0)
        put(c, " A line shows means of %s logged values, and its band their range.",
            cz_count_text((uint64_t)1 << loss->n_merges).text);
    if (loss->count <= FEW_POINTS && loss->count < history->n_steps)
        put(c, " A lower --logging_steps gives more points.");
    if (history->n_skipped > 0)
        put(c, "<tspan dx=\"16\" fill=\"" ALARM "\">| %s skipped</tspan>",
            cz_count_text(history->n_skipped).text);
    if (has_non_finite(history))
        put(c, "<tspan dx=\"16\" fill=\"" ALARM "\">&#215; not finite</tspan>");
    put(c, "</text>\n");
}

cz_status cz_picture_draw(const cz_history *history, const cz_picture_caption *caption,
                          cz_string *svg, cz_error *err)
{
    static const plot plots[] = {
        {"Loss", CZ_SERIES_LOSS, false, .left = 72, .top = 122, .width = 856, .height = 240},
        {"Gradient norm", CZ_SERIES_NORM, false, .left = 72, .top = 444, .width = 232,
         .height = 130},
        {"Learning rate", CZ_SERIES_RATE, true, .left = 384, .top = 444, .width = 232,
         .height = 130},
        {"Tokens a second", CZ_SERIES_SPEED, true, .left = 696, .top = 444, .width = 232,
         .height = 130},
    };
    canvas c = {history, cz_max(caption->total_steps, history->n_steps), svg, CZ_OK, err};
    put(&c,
        CZ_PICTURE_OPENING "xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" "
                           "viewBox=\"0 0 %d %d\" role=\"img\" font-size=\"13\" fill=\"" INK "\" "
                           "font-family=\"system-ui, 'DejaVu Sans', sans-serif\" "
                           "stroke-linejoin=\"round\">\n",
        WIDTH, HEIGHT, WIDTH, HEIGHT);
    put(&c, "<title>Loss, gradient norm, learning rate and speed of a training run</title>\n"
            "<rect width=\"100%%\" height=\"100%%\" rx=\"10\" fill=\"#fff\"/>\n");
    draw_heading(&c, caption);
    for (size_t i = 0; i < CZ_LENGTH(plots); i++)
        draw_plot(&c, plots[i]);
    draw_footnote(&c);
    put(&c, "</svg>\n");
    return c.status;
}
