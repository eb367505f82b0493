/* A run's history as an SVG that needs no other file and has no script. */
#ifndef CZ_TRAIN_OUTPUT_PICTURE_H
#define CZ_TRAIN_OUTPUT_PICTURE_H

#include "core/text.h"
#include "train/output/history.h"

#define CZ_PICTURE_OPENING "<svg class=\"czero-run\" "

/* The texts may hold any bytes. */
typedef struct cz_picture_caption {
    const char *model;
    const char *data;
    size_t total_steps;
} cz_picture_caption;

/* Appends the picture. */
cz_status cz_picture_draw(const cz_history *history, const cz_picture_caption *caption,
                          cz_string *svg, cz_error *err);

#endif
