/* The Python process of `czero prepare` (python/czero/_prepare/), which has the libraries that
 * define Parquet, the hub's data sets and chat templates.
 *
 * Each side writes one JSON object a line, so no text of a user's is ever part of a command. A
 * request names its "job". The answer is any number of {"done", "total"}, {"info"} and {"warning"},
 * and then {"result"} or {"error"}, which may name a "row". The process starts by giving its
 * version as a result, and ends when its input does. */
#ifndef CZ_TRAIN_PREPARE_PYTHON_H
#define CZ_TRAIN_PREPARE_PYTHON_H

#include "core/json.h"
#include "train/log.h"

/* Raise it, with PROTOCOL in _worker.py, when the exchange or any result changes. Results that are
 * kept lie in a folder of this name. */
#define CZ_PREPARE_VERSION "2"

typedef struct cz_python cz_python;

/* Runs the interpreter that CZERO_PYTHON names, or else the `czero` or `python3` on the PATH. If
 * czero's package is not there, gives CZ_ERR_UNSUPPORTED, with `need`, such as "reading Parquet",
 * and the command that installs it. `log` is borrowed. */
cz_status cz_python_start(const char *need, const cz_log *log, cz_python **out, cz_error *err);
void cz_python_stop(cz_python *python); /* Accepts NULL. */

typedef struct cz_python_answer {
    char *result;      /* The caller frees it. NULL after a failure. */
    size_t failed_row; /* SIZE_MAX unless the error names one. */
} cz_python_answer;

/* Deletes the request, for which NULL means that memory ran out. Shows progress under the name of
 * `job`. */
cz_status cz_python_ask(cz_python *python, cJSON *request, const char *job, cz_python_answer *out,
                        cz_error *err);

/* These give the request back, with one more member. If it or `value` is NULL, or memory runs out,
 * they delete both and give NULL. A `text` that is NULL becomes null. */
cJSON *cz_request_add(cJSON *request, const char *key, cJSON *value);
cJSON *cz_request_add_text(cJSON *request, const char *key, const char *text);

/* Leaves the folder for results of this `kind` in `*out`, to be freed by the caller, and makes it.
 */
cz_status cz_prepared_folder(const char *kind, char **out, cz_error *err);

#endif
