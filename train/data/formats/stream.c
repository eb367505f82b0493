#include "train/data/formats/stream.h"

#include <string.h>

#include "core/encoding.h"
#include "core/memory.h"
#include "train/data/formats/foreign.h"

static cz_status read_raw(cz_text_stream *stream, size_t nbytes, cz_error *err)
{
    if (stream->raw_has_ended || stream->raw.length >= nbytes)
        return CZ_OK;
    CZ_TRY(cz_bytes_read(stream->bytes, nbytes - stream->raw.length, &stream->raw, err));
    stream->raw_has_ended = stream->raw.length < nbytes;
    return CZ_OK;
}

static void drop_start(cz_string *text, size_t nbytes)
{
    if (nbytes == 0)
        return;
    text->length -= nbytes;
    memmove(text->data, text->data + nbytes, text->length + 1);
}

/* As Python does when it reads text. */
static void unify_line_ends(cz_text_stream *stream, size_t from)
{
    cz_string *text = &stream->window;
    char *out = text->data + from;
    const char *in = out;
    const char *end = text->data + text->length;
    if (in == end)
        return;
    in += stream->follows_return && *in == '\n';
    stream->follows_return = end[-1] == '\r';
    while (in < end) {
        const size_t nbytes = (size_t)(strchrnul(in, '\r') - in);
        if (out != in)
            memmove(out, in, nbytes);
        out += nbytes;
        in += nbytes;
        if (in < end) {
            in += in[1] == '\n' ? 2 : 1;
            *out++ = '\n';
        }
    }
    *out = '\0';
    text->length = (size_t)(out - text->data);
}

/* The text ahead ends where the fault is, at `byte`. */
static cz_status refuse_encoding(const cz_text_stream *stream, unsigned char byte, cz_error *err)
{
    const size_t line = cz_text_stream_line_at(stream, stream->n_ahead);
    if (strcmp(stream->encoding, CZ_UTF8) != 0)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s, line %zu: the file starts as %s text but does not go on as that; save "
                       "it as UTF-8",
                       stream->path, line, stream->encoding);
    const char *cat = cz_bytes_are_inflated(stream->bytes) ? "zcat" : "cat";
    if (byte == 0 && line > 1) /* UTF-16 has one in its first line end at the latest. */
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s, line %zu: there is a NUL (byte 0x00), which is not text; remove it:\n"
                       "  %s %s | tr -d '\\000' > NEW_FILE",
                       stream->path, line, cat, cz_shell_path(stream->path).text);
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s, line %zu: byte 0x%02x is not UTF-8 text, and the file does not say which "
                   "encoding it has; save it as UTF-8, or, if it is %s:\n  %s %s | iconv -f %s -t "
                   "UTF-8 > NEW_FILE",
                   stream->path, line, byte,
                   byte ? "from a Western European Windows" : "UTF-16 with no byte-order mark", cat,
                   cz_shell_path(stream->path).text, byte ? "WINDOWS-1252" : "UTF-16LE");
}

static cz_status read_piece(cz_text_stream *stream, cz_error *err)
{
    cz_string *window = &stream->window;
    cz_string *raw = &stream->raw;
    CZ_TRY(read_raw(stream, stream->piece_nbytes, err));
    drop_start(window, window->length - stream->n_ahead);
    stream->at = window->data;

    const size_t nbytes = cz_min(raw->length, stream->piece_nbytes);
    size_t used_nbytes;
    CZ_TRY(cz_append_as_utf8(window, stream->encoding, raw->data, nbytes, &used_nbytes, err));
    const size_t length = stream->n_ahead + strlen(window->data + stream->n_ahead);
    const bool has_nul = length < window->length;
    window->length = length;
    unify_line_ends(stream, stream->n_ahead);
    stream->at = window->data;
    stream->n_ahead = window->length;

    /* A piece has room for any character, so one that gives none starts with a fault. */
    if (has_nul || (used_nbytes == 0 && nbytes > 0))
        return refuse_encoding(stream, has_nul ? 0 : (unsigned char)raw->data[0], err);
    drop_start(raw, used_nbytes);
    stream->has_ended = stream->raw_has_ended && raw->length == 0;
    return CZ_OK;
}

cz_status cz_text_stream_open(cz_text_stream *stream, const cz_fs *fs, const char *path,
                              size_t piece_nbytes, cz_error *err)
{
    *stream = (cz_text_stream){.path = path,
                               .at = "",
                               .line = 1,
                               .piece_nbytes = cz_max(piece_nbytes, CZ_MAX_CHARACTER_NBYTES)};
    CZ_TRY(cz_bytes_open(fs, path, piece_nbytes, &stream->bytes, err));
    CZ_TRY(read_raw(stream, CZ_FOREIGN_HEAD_NBYTES, err));
    CZ_TRY(cz_refuse_foreign(path, &stream->raw, err));
    stream->encoding = cz_encoding_of(stream->raw.data, stream->raw.length);
    CZ_TRY(cz_text_stream_look(stream, 1, err));
    if (cz_starts_with(stream->at, CZ_BYTE_ORDER_MARK))
        cz_text_stream_take(stream, strlen(CZ_BYTE_ORDER_MARK));
    return CZ_OK;
}

void cz_text_stream_close(cz_text_stream *stream)
{
    free(stream->window.data);
    free(stream->raw.data);
    cz_bytes_close(stream->bytes);
}

cz_status cz_text_stream_look(cz_text_stream *stream, size_t nbytes, cz_error *err)
{
    while (stream->n_ahead < nbytes && !stream->has_ended)
        CZ_TRY(read_piece(stream, err));
    return CZ_OK;
}

cz_status cz_text_stream_look_further(cz_text_stream *stream, size_t offset, cz_error *err)
{
    const size_t nbytes = cz_min(stream->n_ahead - offset, CZ_MAX_ROW_NBYTES / 4);
    return cz_text_stream_look(stream, stream->n_ahead + nbytes + 1, err);
}

size_t cz_text_stream_line_at(const cz_text_stream *stream, size_t offset)
{
    size_t line = stream->line;
    const char *end = stream->at + offset;
    for (const char *at = stream->at; (at = memchr(at, '\n', (size_t)(end - at))); at++)
        line++;
    return line;
}

void cz_text_stream_take(cz_text_stream *stream, size_t nbytes)
{
    stream->line = cz_text_stream_line_at(stream, nbytes);
    stream->at += nbytes;
    stream->n_taken = nbytes;
    stream->n_ahead -= nbytes;
}
