#include "train/data/formats/foreign.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "core/numbers.h"
#include "train/data/formats/bytes.h"

#define PREPARE "give it whole and not gzipped, and `czero prepare` converts it"
#define UNPACK "unpack it"
#define MAGIC(literal) .magic = (literal), .magic_nbytes = sizeof(literal) - 1

typedef struct foreign_format {
    const char *name;
    const char *remedy;
    const char *command; /* The path follows it. May be NULL. */
    const char *endings[4];
    const char *magic;
    size_t magic_nbytes;
    size_t magic_offset;
} foreign_format;

static const foreign_format formats[] = {
    {"Parquet", PREPARE, NULL, {".parquet", ".pq"}, MAGIC("PAR1\x15")},
    {"Feather", PREPARE, NULL, {".feather"}, MAGIC("ARROW1\0\0")},
    {"Arrow", PREPARE, NULL, {".arrow"}, MAGIC("\xff\xff\xff\xff")},
    {"Excel",
     "save it as CSV UTF-8",
     NULL,
     {".xlsx", ".xlsm", ".xls", ".ods"},
     MAGIC("\xd0\xcf\x11\xe0")},
    {"tar", UNPACK, "tar -xf", {".tar", ".tgz"}, MAGIC("ustar\0"), .magic_offset = 257},
    {"tar", UNPACK, "tar -xf", {NULL}, MAGIC("ustar  \0"), .magic_offset = 257},
    {"zip", UNPACK, "unzip", {".zip"}, MAGIC("PK\3\4")},
    {"Zstandard", UNPACK, "unzstd", {".zst"}, MAGIC("\x28\xb5\x2f\xfd")},
    {"xz", UNPACK, "unxz -k", {".xz"}, MAGIC("\xfd\x37zXZ\0")},
    {"bzip2", UNPACK, "bunzip2 -k", {".bz2"}, MAGIC("1AY&SY"), .magic_offset = 4},
    {"7-Zip", UNPACK, "7z x", {".7z"}, MAGIC("7z\xbc\xaf\x27\x1c")},
    {"twice gzipped", "unpack it once", "gunzip -k", {NULL}, MAGIC("\x1f\x8b")},
};

static bool ends_as(const char *path, size_t length, const char *ending)
{
    const size_t nbytes = strlen(ending);
    return length >= nbytes && strncasecmp(path + length - nbytes, ending, nbytes) == 0;
}

bool cz_has_data_ending(const char *path, const char *ending)
{
    size_t length = strlen(path);
    if (ends_as(path, length, ".gz"))
        length -= strlen(".gz");
    return ends_as(path, length, ending);
}

cz_shell_word cz_shell_path(const char *path)
{
    cz_shell_word word = {"'./"};
    size_t length = path[0] == '-' ? 3 : 1;
    for (const char *at = path; *at; at++) {
        if ((unsigned char)*at < ' ' || length + sizeof "'\\'''" > sizeof word.text)
            return (cz_shell_word){"FILE"};
        const char *spelling = *at == '\'' ? "'\\''" : at;
        const size_t nbytes = *at == '\'' ? 4 : 1;
        memcpy(word.text + length, spelling, nbytes);
        length += nbytes;
    }
    memcpy(word.text + length, "'", sizeof "'");
    return word;
}

static bool has_magic(const foreign_format *format, const cz_string *head)
{
    return head->length >= format->magic_offset + format->magic_nbytes &&
           memcmp(head->data + format->magic_offset, format->magic, format->magic_nbytes) == 0;
}

/* The ending goes first, since a workbook is a zip file too. */
static const foreign_format *find_format(const char *path, const cz_string *head)
{
    for (size_t i = 0; i < CZ_LENGTH(formats); i++) {
        for (size_t k = 0; k < CZ_LENGTH(formats[i].endings) && formats[i].endings[k]; k++) {
            if (cz_has_data_ending(path, formats[i].endings[k]))
                return &formats[i];
        }
    }
    for (size_t i = 0; i < CZ_LENGTH(formats); i++) {
        if (has_magic(&formats[i], head))
            return &formats[i];
    }
    return NULL;
}

static bool is_web_page(const char *text)
{
    text += strspn(text, "\xef\xbb\xbf \t\r\n");
    return strncasecmp(text, "<!doctype html", strlen("<!doctype html")) == 0 ||
           strncasecmp(text, "<html", strlen("<html")) == 0;
}

static bool is_lfs_pointer(const char *text)
{
    return cz_starts_with(text, "version https://git-lfs");
}

bool cz_is_arrow_file(const char *path)
{
    cz_bytes *bytes = NULL;
    cz_string head = {0};
    bool is_arrow = false;
    if (cz_bytes_open(cz_system_fs(), path, CZ_FOREIGN_HEAD_NBYTES, &bytes, NULL) == CZ_OK &&
        cz_bytes_read(bytes, CZ_FOREIGN_HEAD_NBYTES, &head, NULL) == CZ_OK && head.length > 0) {
        const foreign_format *format = find_format(path, &head);
        is_arrow = format && strcmp(format->remedy, PREPARE) == 0 && !is_lfs_pointer(head.data) &&
                   !is_web_page(head.data) && !cz_bytes_are_inflated(bytes);
    }
    free(head.data);
    cz_bytes_close(bytes);
    return is_arrow;
}

cz_status cz_refuse_foreign(const char *path, const cz_string *head, cz_error *err)
{
    if (is_lfs_pointer(head->data))
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s is a Git LFS pointer, not the data; run `git lfs pull`", path);
    if (is_web_page(head->data) && !cz_has_data_ending(path, ".html"))
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s is a web page, not the data; download the raw file, or, to train on "
                       "the HTML itself, end its name in .html",
                       path);
    const foreign_format *format = find_format(path, head);
    if (!format)
        return CZ_OK;
    if (!format->command)
        return cz_fail(err, CZ_ERR_UNSUPPORTED, "%s: this %s file cannot be read; %s", path,
                       format->name, format->remedy);
    return cz_fail(err, CZ_ERR_UNSUPPORTED, "%s: %s files are not supported; %s:\n  %s %s", path,
                   format->name, format->remedy, format->command, cz_shell_path(path).text);
}
