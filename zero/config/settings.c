#include "zero/config/settings.h"

cz_update_numbers cz_settings_hyperparams(const cz_settings *settings, size_t group,
                                          uint64_t n_updates)
{
    cz_update_numbers hyperparams = {
        .size = sizeof hyperparams,
        .learning_rate = cz_schedule_rate(&settings->schedule, group, n_updates),
        .weight_decay = settings->weight_decay,
        .beta1 = settings->beta1,
        .beta2 = settings->beta2,
        .eps = settings->eps,
    };
    cz_schedule_betas(&settings->schedule, n_updates, &hyperparams.beta1, &hyperparams.beta2);
    return hyperparams;
}
