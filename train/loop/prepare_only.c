#include "train/loop/prepare_only.h"

#include <stdlib.h>

#include "core/comm/comm.h"
#include "train/output/token_rows.h"
#include "train/prepare/python.h"
#include "train/setup/inputs.h"
#include "train/setup/threads.h"

static cz_status check_output(const cz_train_options *options, cz_error *err)
{
    const char *const sources[] = {options->train_file, options->validation_file,
                                   options->test_file, options->chat_template_path};
    for (size_t i = 0; i < CZ_LENGTH(sources) && options->output_file; i++) {
        if (sources[i] && cz_is_same_file(sources[i], options->output_file))
            return cz_fail(err, CZ_ERR_CONFIG,
                           "--output_file would replace %s, which is an input; name another file",
                           sources[i]);
    }
    return CZ_OK;
}

static cz_status write_output(const cz_inputs *inputs, cz_error *err)
{
    const char *path = inputs->options->output_file;
    if (!cz_task_predicts_next_tokens(inputs->config.task))
        return cz_fail(err, CZ_ERR_CONFIG,
                       "--output_file is for causal-lm, and the task is %s; drop it, and give "
                       "zero_train the same data",
                       cz_task_names[inputs->config.task]);
    CZ_TRY(cz_write_token_rows(inputs->train_data, path, err));
    cz_log_message(inputs->log, CZ_LOG_INFO, "wrote the rows to train on to %s", path);
    return CZ_OK;
}

cz_status cz_prepare_only(const cz_train_options *options, cz_comm *comm, const cz_log *log,
                          cz_error *err)
{
    const bool leads = cz_comm_rank(comm) == 0;
    cz_train_options own = *options;
    cz_inputs inputs = {.options = &own, .comm = comm, .log = leads ? log : NULL};
    char *spill_dir = NULL;
    cz_status status;

    cz_comm_set_activity(comm, CZ_ACTIVITY_WORKING_ALONE);
    CZ_TRY(cz_comm_agree(comm, check_output(options, err), err));
    CZ_TRY(cz_share_cores(comm, err));
    /* The output folder is the later run's to make. */
    CZ_TRY_CLEANUP(cz_comm_agree(comm, cz_prepared_folder("rows", &spill_dir, err), err));
    own.output_dir = spill_dir;
    CZ_TRY_CLEANUP(cz_inputs_load(&inputs, NULL, err));
    if (leads && options->output_file)
        status = write_output(&inputs, err);
    status = cz_comm_agree(comm, status, err);

cleanup:
    cz_inputs_clear(&inputs);
    free(spill_dir);
    return status;
}
