/* Splits a pickle into instructions, in one form for all six protocols. */
#ifndef CZ_CKPT_FORMATS_TORCH_OPCODES_H
#define CZ_CKPT_FORMATS_TORCH_OPCODES_H

#include "ckpt/formats/torch/records.h"

typedef enum cz_action {
    CZ_OP_INVALID = 0,
    CZ_OP_NOTHING,
    CZ_OP_PROTOCOL,
    CZ_OP_STOP,
    CZ_OP_MARK,
    CZ_OP_POP,
    CZ_OP_DUP,
    CZ_OP_GET,
    CZ_OP_PUT,
    CZ_OP_MEMOIZE,
    CZ_OP_NONE,
    CZ_OP_BOOL,
    CZ_OP_INT,
    CZ_OP_FLOAT,
    CZ_OP_TEXT,
    CZ_OP_OTHER,
    CZ_OP_LIST,
    CZ_OP_DICT,
    CZ_OP_APPEND,
    CZ_OP_SET_ITEMS,
    CZ_OP_GLOBAL, /* Its text is the module, a newline and the name. */
    CZ_OP_STACK_GLOBAL,
    CZ_OP_EXTENSION,
    CZ_OP_CALL,
    CZ_OP_INST, /* Its text is that of CZ_OP_GLOBAL. */
    CZ_OP_OBJ,
    CZ_OP_BUILD,
    CZ_OP_PERSISTENT_ID,
    CZ_OP_TEXT_ID,
} cz_action;

#define CZ_TO_MARK (-1)

typedef struct cz_op {
    cz_action action;
    int n_operands; /* How many values it takes off the stack, or CZ_TO_MARK. */
    int64_t integer;
    double number;
    const char *text; /* Not NUL-terminated. It lasts until the next instruction is read. */
    size_t length;
} cz_op;

/* Start it zeroed but for the first two fields, and free `buffer`. */
typedef struct cz_opcodes {
    cz_records *records;
    size_t record;
    size_t position; /* In the record. It may be set between instructions. */
    char *buffer;
    size_t buffer_begin;
    size_t buffer_end;
    bool read_failed; /* The last failure came from the file, and its message is complete. */
} cz_opcodes;

/* Unless `read_failed` is set, a failure's message gives only the cause. */
cz_status cz_opcodes_next(cz_opcodes *input, cz_op *op, cz_error *err);

#endif
