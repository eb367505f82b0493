/* Beside cz_config_fill_auto(), which czero/config.h declares. */
#ifndef CZ_ZERO_CONFIG_FILL_AUTO_H
#define CZ_ZERO_CONFIG_FILL_AUTO_H

#include <czero/config.h>

/* Makes up the keys that depend on the length of the run, so that the config resolves before that
 * is known, or where no step will be taken. */
void cz_config_fill_placeholders(cz_config *config);

#endif
