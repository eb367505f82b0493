#include "tools/zero_ckpt/input.h"

#include "ckpt/hf/open.h"
#include "core/encoding.h"
#include "tools/cli/console.h"

#define REPLACEMENT_CHARACTER 0xfffdU

cz_status cz_ckpt_input_open(const char *path, const char *tag, cz_ckpt_input *out, cz_error *err)
{
    const cz_fs *fs = cz_system_fs();
    *out = (cz_ckpt_input){0};
    if (tag || cz_is_folder(fs, path)) {
        const cz_status status = cz_ckpt_open(path, tag, &out->ckpt, err);
        if (status == CZ_OK)
            out->table = out->ckpt->table;
        if (status != CZ_ERR_NOT_FOUND || tag || !cz_weights_in_folder(fs, path))
            return status;
    }
    return cz_weights_open(fs, path, &out->table, err);
}

void cz_ckpt_input_close(cz_ckpt_input *input)
{
    if (input->ckpt)
        cz_ckpt_close(input->ckpt);
    else
        cz_table_close(input->table);
}

const char *cz_ckpt_input_path(const cz_ckpt_input *input)
{
    return input->ckpt ? input->ckpt->dir : cz_table_name(input->table);
}

bool cz_ckpt_input_has_moments(const cz_ckpt_input *input)
{
    for (size_t i = 0; i < cz_table_n_entries(input->table); i++) {
        if (cz_table_entry(input->table, i)->role != CZ_ROLE_WEIGHT)
            return true;
    }
    return false;
}

static uint32_t next_character(const char **cursor)
{
    uint32_t code;
    const size_t nbytes = cz_first_character(*cursor, &code);
    *cursor += nbytes > 0 ? nbytes : 1;
    return nbytes > 0 ? code : REPLACEMENT_CHARACTER;
}

void cz_print_json_text(const char *text)
{
    if (!text) {
        fputs("null", stdout);
        return;
    }
    putchar('"');
    for (const char *cursor = text; *cursor;) {
        const uint32_t code = next_character(&cursor);
        if (code == '"' || code == '\\')
            printf("\\%c", (int)code);
        else if (code >= ' ' && code < 0x7f)
            putchar((int)code);
        else if (code < 0x10000)
            printf("\\u%04x", code);
        else
            printf("\\u%04x\\u%04x", 0xd800 + ((code - 0x10000) >> 10), 0xdc00 + (code & 0x3ff));
    }
    putchar('"');
}

void cz_print_cell(const char *text, size_t width)
{
    for (size_t used = cz_print_harmless(stdout, text); used < width; used++)
        putchar(' ');
}
