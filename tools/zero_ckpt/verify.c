#include "ckpt/hf/names.h"
#include "core/text.h"
#include "tools/zero_ckpt/commands.h"
#include "tools/zero_ckpt/input.h"
#include "tools/zero_ckpt/salvage.h"

static void print_verdict(const char *path, const cz_audit *audit)
{
    const char *plural = audit->n_files == 1 ? "" : "s";
    for (size_t i = 0; i < audit->faults.count; i++) {
        printf("bad: ");
        cz_print_cell(audit->faults.names[i], 0);
        printf("\n");
    }
    cz_print_cell(path, 0);
    if (audit->faults.count > 0)
        printf(": %zu bad of %zu file%s\n", audit->faults.count, audit->n_files, plural);
    else
        printf(": no fault in %zu file%s, %s\n", audit->n_files, plural,
               cz_bytes_text((double)audit->nbytes).text);
    if (audit->n_unchecked > 0)
        printf("no checksum in %zu of them: the structure was checked, but a changed value would "
               "not show\n",
               audit->n_unchecked);
}

static void warn_of_missing(const cz_ckpt *ckpt, cz_console *console)
{
    cz_listing missing = {0};
    for (size_t i = 0; i < ckpt->missing.count; i++)
        cz_listing_add(&missing, ckpt->missing.names[i]);
    if (missing.count > 0)
        cz_console_message(console, CZ_LOG_WARNING,
                           "no values were saved for %s; zero_to_fp32 takes them from --base",
                           cz_listing_text(&missing).text);
}

/* `err` says why it could not be opened. That stays the answer unless single files are bad. */
static cz_status verify_unopened(const cz_ckpt_args *request, cz_error *err)
{
    cz_audit audit = {0};
    cz_error unwanted;
    const bool names_files =
        cz_salvage(request->paths[0], request->tags[0], err->message, &audit, &unwanted) == CZ_OK &&
        audit.faults.count > 0;
    if (names_files)
        print_verdict(request->paths[0], &audit);
    cz_names_clear(&audit.faults);
    return names_files ? CZ_OK : err->status;
}

cz_status cz_verify(const cz_ckpt_args *request, bool *is_good, cz_error *err)
{
    cz_ckpt_input input;
    cz_audit audit = {0};
    *is_good = false;
    if (cz_ckpt_input_open(request->paths[0], request->tags[0], &input, err) != CZ_OK)
        return verify_unopened(request, err);
    const cz_status status = cz_table_verify(input.table, &audit, err);
    if (status == CZ_OK) {
        if (input.ckpt)
            warn_of_missing(input.ckpt, request->console);
        print_verdict(cz_ckpt_input_path(&input), &audit);
    }
    *is_good = audit.faults.count == 0;
    cz_names_clear(&audit.faults);
    cz_ckpt_input_close(&input);
    return status;
}
