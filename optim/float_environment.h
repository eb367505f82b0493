#ifndef CZ_OPTIM_FLOAT_ENVIRONMENT_H
#define CZ_OPTIM_FLOAT_ENVIRONMENT_H

#include <fenv.h>

/* The program around us may have told this thread to flush subnormals. Give the result to
 * fesetenv() afterwards. */
static inline fenv_t cz_use_default_floats(void)
{
    fenv_t callers_environment;
    fegetenv(&callers_environment);
    fesetenv(FE_DFL_ENV);
    return callers_environment;
}

#endif
