/* What SIGTERM, SIGINT and SIGUSR1 mean to a process that trains. */
#ifndef CZ_TOOLS_ZERO_TRAIN_SIGNALS_H
#define CZ_TOOLS_ZERO_TRAIN_SIGNALS_H

#include "train/signals.h"

#define CZ_EXIT_SIGNAL_BASE 128

/* From now on the signals fill in the result. Before the run trains, SIGTERM and SIGINT end the
 * process instead. If `hears_terminal`, so does a second Ctrl-C. */
cz_signals *cz_signals_catch(bool hears_terminal);

/* The exit status of a run that this signal has stopped. */
int cz_exit_status_of(cz_signal request);

/* Call it for each SIGTERM or SIGINT, from a handler if need be. Returns whether that was a second
 * Ctrl-C. Wrappers such as timeout and sudo pass one on twice, so it must come a little later. */
bool cz_signals_note_stop(int number);

#endif
