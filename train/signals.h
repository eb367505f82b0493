/* The signals that a run answers while it trains. Telling one rank is enough, from any thread or
 * from a signal handler: all ranks answer at the next step boundary. */
#ifndef CZ_TRAIN_SIGNALS_H
#define CZ_TRAIN_SIGNALS_H

#include <stdatomic.h>
#include <stdbool.h>

/* Of several at once, the last of these wins. */
typedef enum cz_signal {
    CZ_SIGNAL_NONE,
    CZ_SIGNAL_SAVE,      /* Save, and go on. */
    CZ_SIGNAL_INTERRUPT, /* Save, and stop. These two differ only in the run's result. */
    CZ_SIGNAL_TERMINATE,
    CZ_N_SIGNALS,
} cz_signal;

typedef struct cz_signals {
    atomic_bool asked[CZ_N_SIGNALS]; /* The run clears what it takes up. */
    /* Set by the run before its first step. Until then it has nothing to lose, and answers none. */
    atomic_bool is_training;
} cz_signals;

#endif
