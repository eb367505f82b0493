#include "ckpt/formats/torch/opcodes.h"

#include <errno.h>
#include <string.h>

#include "ckpt/formats/torch/limits.h"
#include "core/memory.h"

#define BUFFER_NBYTES (2 * CZ_PICKLE_MAX_TEXT_NBYTES)

/* What follows an opcode. */
typedef enum argument {
    NO_ARGUMENT = 0, /* The `width` of its form is its integer. */
    UNSIGNED,        /* `width` bytes. */
    SIGNED,
    DOUBLE,
    COUNTED, /* A length of `width` bytes, then that many bytes. */
    LINES,   /* `width` lines. */
} argument;

typedef struct form {
    cz_action action;
    int n_operands;
    argument argument;
    unsigned width;
} form;

/* The comments give the names in Python's pickletools. */
static const form forms[256] = {
    [0x80] = {CZ_OP_PROTOCOL, 0, UNSIGNED, 1},             /* PROTO */
    [0x95] = {CZ_OP_NOTHING, 0, UNSIGNED, 8},              /* FRAME */
    [0x98] = {CZ_OP_NOTHING, 0, NO_ARGUMENT, 0},           /* READONLY_BUFFER */
    ['.'] = {CZ_OP_STOP, 1, NO_ARGUMENT, 0},               /* STOP */
    ['('] = {CZ_OP_MARK, 0, NO_ARGUMENT, 0},               /* MARK */
    ['0'] = {CZ_OP_POP, 1, NO_ARGUMENT, 0},                /* POP */
    ['1'] = {CZ_OP_POP, CZ_TO_MARK, NO_ARGUMENT, 0},       /* POP_MARK */
    ['2'] = {CZ_OP_DUP, 0, NO_ARGUMENT, 0},                /* DUP */
    ['g'] = {CZ_OP_GET, 0, LINES, 1},                      /* GET */
    ['h'] = {CZ_OP_GET, 0, UNSIGNED, 1},                   /* BINGET */
    ['j'] = {CZ_OP_GET, 0, UNSIGNED, 4},                   /* LONG_BINGET */
    ['p'] = {CZ_OP_PUT, 0, LINES, 1},                      /* PUT */
    ['q'] = {CZ_OP_PUT, 0, UNSIGNED, 1},                   /* BINPUT */
    ['r'] = {CZ_OP_PUT, 0, UNSIGNED, 4},                   /* LONG_BINPUT */
    [0x94] = {CZ_OP_MEMOIZE, 0, NO_ARGUMENT, 0},           /* MEMOIZE */
    ['N'] = {CZ_OP_NONE, 0, NO_ARGUMENT, 0},               /* NONE */
    [0x88] = {CZ_OP_BOOL, 0, NO_ARGUMENT, 1},              /* NEWTRUE */
    [0x89] = {CZ_OP_BOOL, 0, NO_ARGUMENT, 0},              /* NEWFALSE */
    ['I'] = {CZ_OP_INT, 0, LINES, 1},                      /* INT */
    ['L'] = {CZ_OP_INT, 0, LINES, 1},                      /* LONG */
    ['J'] = {CZ_OP_INT, 0, SIGNED, 4},                     /* BININT */
    ['K'] = {CZ_OP_INT, 0, UNSIGNED, 1},                   /* BININT1 */
    ['M'] = {CZ_OP_INT, 0, UNSIGNED, 2},                   /* BININT2 */
    [0x8a] = {CZ_OP_INT, 0, COUNTED, 1},                   /* LONG1 */
    [0x8b] = {CZ_OP_INT, 0, COUNTED, 4},                   /* LONG4 */
    ['F'] = {CZ_OP_FLOAT, 0, LINES, 1},                    /* FLOAT */
    ['G'] = {CZ_OP_FLOAT, 0, DOUBLE, 8},                   /* BINFLOAT */
    ['S'] = {CZ_OP_TEXT, 0, LINES, 1},                     /* STRING */
    ['V'] = {CZ_OP_TEXT, 0, LINES, 1},                     /* UNICODE */
    ['T'] = {CZ_OP_TEXT, 0, COUNTED, 4},                   /* BINSTRING */
    ['U'] = {CZ_OP_TEXT, 0, COUNTED, 1},                   /* SHORT_BINSTRING */
    ['X'] = {CZ_OP_TEXT, 0, COUNTED, 4},                   /* BINUNICODE */
    [0x8c] = {CZ_OP_TEXT, 0, COUNTED, 1},                  /* SHORT_BINUNICODE */
    [0x8d] = {CZ_OP_TEXT, 0, COUNTED, 8},                  /* BINUNICODE8 */
    ['B'] = {CZ_OP_OTHER, 0, COUNTED, 4},                  /* BINBYTES */
    ['C'] = {CZ_OP_OTHER, 0, COUNTED, 1},                  /* SHORT_BINBYTES */
    [0x8e] = {CZ_OP_OTHER, 0, COUNTED, 8},                 /* BINBYTES8 */
    [0x96] = {CZ_OP_OTHER, 0, COUNTED, 8},                 /* BYTEARRAY8 */
    [0x97] = {CZ_OP_OTHER, 0, NO_ARGUMENT, 0},             /* NEXT_BUFFER */
    [']'] = {CZ_OP_LIST, 0, NO_ARGUMENT, 0},               /* EMPTY_LIST */
    [')'] = {CZ_OP_LIST, 0, NO_ARGUMENT, 0},               /* EMPTY_TUPLE */
    [0x8f] = {CZ_OP_LIST, 0, NO_ARGUMENT, 0},              /* EMPTY_SET */
    [0x85] = {CZ_OP_LIST, 1, NO_ARGUMENT, 0},              /* TUPLE1 */
    [0x86] = {CZ_OP_LIST, 2, NO_ARGUMENT, 0},              /* TUPLE2 */
    [0x87] = {CZ_OP_LIST, 3, NO_ARGUMENT, 0},              /* TUPLE3 */
    ['l'] = {CZ_OP_LIST, CZ_TO_MARK, NO_ARGUMENT, 0},      /* LIST */
    ['t'] = {CZ_OP_LIST, CZ_TO_MARK, NO_ARGUMENT, 0},      /* TUPLE */
    [0x91] = {CZ_OP_LIST, CZ_TO_MARK, NO_ARGUMENT, 0},     /* FROZENSET */
    ['}'] = {CZ_OP_DICT, 0, NO_ARGUMENT, 0},               /* EMPTY_DICT */
    ['d'] = {CZ_OP_DICT, CZ_TO_MARK, NO_ARGUMENT, 0},      /* DICT */
    ['a'] = {CZ_OP_APPEND, 1, NO_ARGUMENT, 0},             /* APPEND */
    ['e'] = {CZ_OP_APPEND, CZ_TO_MARK, NO_ARGUMENT, 0},    /* APPENDS */
    [0x90] = {CZ_OP_APPEND, CZ_TO_MARK, NO_ARGUMENT, 0},   /* ADDITEMS */
    ['s'] = {CZ_OP_SET_ITEMS, 2, NO_ARGUMENT, 0},          /* SETITEM */
    ['u'] = {CZ_OP_SET_ITEMS, CZ_TO_MARK, NO_ARGUMENT, 0}, /* SETITEMS */
    ['c'] = {CZ_OP_GLOBAL, 0, LINES, 2},                   /* GLOBAL */
    [0x93] = {CZ_OP_STACK_GLOBAL, 2, NO_ARGUMENT, 0},      /* STACK_GLOBAL */
    [0x82] = {CZ_OP_EXTENSION, 0, UNSIGNED, 1},            /* EXT1 */
    [0x83] = {CZ_OP_EXTENSION, 0, UNSIGNED, 2},            /* EXT2 */
    [0x84] = {CZ_OP_EXTENSION, 0, SIGNED, 4},              /* EXT4 */
    ['R'] = {CZ_OP_CALL, 2, NO_ARGUMENT, 0},               /* REDUCE */
    [0x81] = {CZ_OP_CALL, 2, NO_ARGUMENT, 0},              /* NEWOBJ */
    [0x92] = {CZ_OP_CALL, 3, NO_ARGUMENT, 0},              /* NEWOBJ_EX */
    ['i'] = {CZ_OP_INST, CZ_TO_MARK, LINES, 2},            /* INST */
    ['o'] = {CZ_OP_OBJ, CZ_TO_MARK, NO_ARGUMENT, 0},       /* OBJ */
    ['b'] = {CZ_OP_BUILD, 1, NO_ARGUMENT, 0},              /* BUILD */
    ['Q'] = {CZ_OP_PERSISTENT_ID, 1, NO_ARGUMENT, 0},      /* BINPERSID */
    ['P'] = {CZ_OP_TEXT_ID, 0, LINES, 1},                  /* PERSID */
};

static size_t count_left(const cz_opcodes *input)
{
    return input->records->items[input->record].nbytes - input->position;
}

static cz_status ends_early(cz_error *err)
{
    return cz_fail(err, CZ_ERR_FORMAT, "it is cut short");
}

/* Moves the buffer to the position, and keeps what it holds from there on. */
static cz_status refill(cz_opcodes *input, cz_error *err)
{
    if (!input->buffer)
        CZ_TRY(CZ_NEW(input->buffer, BUFFER_NBYTES, err));
    size_t n_kept = 0;
    if (input->position >= input->buffer_begin && input->position < input->buffer_end) {
        n_kept = input->buffer_end - input->position;
        memmove(input->buffer, input->buffer + (input->position - input->buffer_begin), n_kept);
    }
    const size_t nbytes = cz_min(BUFFER_NBYTES, count_left(input));
    const cz_status status =
        cz_records_read(input->records, input->record, input->position + n_kept,
                        input->buffer + n_kept, nbytes - n_kept, err);
    input->read_failed = status != CZ_OK;
    input->buffer_begin = input->position;
    input->buffer_end = input->position + (status == CZ_OK ? nbytes : 0);
    return status;
}

static inline cz_status peek(cz_opcodes *input, size_t nbytes, const char **out, cz_error *err)
{
    if (input->position < input->buffer_begin || input->position + nbytes > input->buffer_end) {
        if (nbytes > count_left(input))
            return ends_early(err);
        CZ_TRY(refill(input, err));
    }
    *out = input->buffer + (input->position - input->buffer_begin);
    return CZ_OK;
}

static inline cz_status take(cz_opcodes *input, size_t nbytes, const char **out, cz_error *err)
{
    CZ_TRY(peek(input, nbytes, out, err));
    input->position += nbytes;
    return CZ_OK;
}

static int64_t signed_little_endian(const char *bytes, size_t nbytes)
{
    uint64_t bits = cz_little_endian(bytes, nbytes);
    if (nbytes > 0 && nbytes < 8 && (bytes[nbytes - 1] & 0x80))
        bits |= UINT64_MAX << (8 * nbytes);
    return (int64_t)bits;
}

static cz_status read_counted(cz_opcodes *input, uint64_t nbytes, cz_op *op, cz_error *err)
{
    if (nbytes > count_left(input))
        return ends_early(err);
    const size_t max_nbytes = op->action == CZ_OP_INT ? 8 : CZ_PICKLE_MAX_TEXT_NBYTES;
    if (op->action == CZ_OP_OTHER || nbytes > max_nbytes) {
        op->action = CZ_OP_OTHER;
        input->position += nbytes;
        return CZ_OK;
    }
    CZ_TRY(take(input, nbytes, &op->text, err));
    op->length = nbytes;
    if (op->action == CZ_OP_INT)
        op->integer = signed_little_endian(op->text, nbytes);
    return CZ_OK;
}

/* The text leaves out the last newline. */
static cz_status read_lines(cz_opcodes *input, size_t n_lines, cz_op *op, cz_error *err)
{
    size_t nbytes = 0;
    do {
        if (++nbytes > CZ_PICKLE_MAX_TEXT_NBYTES)
            return cz_fail(err, CZ_ERR_UNSUPPORTED, "a line is longer than the limit of %s",
                           cz_bytes_text(CZ_PICKLE_MAX_TEXT_NBYTES).text);
        CZ_TRY(peek(input, nbytes, &op->text, err));
        n_lines -= op->text[nbytes - 1] == '\n';
    } while (n_lines > 0);
    op->length = nbytes - 1;
    input->position += nbytes;
    return CZ_OK;
}

/* Protocol 0 spells numbers in decimal. The newline after the text stops the conversions. */
static cz_status parse_decimal(cz_op *op, cz_error *err)
{
    const char *end = op->text + op->length;
    char *stop = NULL;
    errno = 0;
    if (op->length == 0 || (unsigned char)op->text[0] <= ' ')
        return cz_fail(err, CZ_ERR_FORMAT, "a number is missing");
    if (op->action == CZ_OP_FLOAT) {
        op->number = strtod(op->text, &stop);
        if (stop != end) /* The locale has another decimal point. */
            op->action = CZ_OP_OTHER;
        return CZ_OK;
    }
    op->integer = strtoll(op->text, &stop, 10);
    if (stop == op->text || stop + (*stop == 'L') != end)
        return cz_fail(err, CZ_ERR_FORMAT, "a number is malformed");
    if (op->action == CZ_OP_INT && errno == ERANGE)
        op->action = CZ_OP_OTHER;
    else if (op->action == CZ_OP_INT && op->length == 2 && op->text[0] == '0')
        op->action = CZ_OP_BOOL;
    return CZ_OK;
}

/* Protocol 0 escapes its texts. It cannot hold tensors, so only texts without escapes are kept. */
static void parse_escaped(cz_op *op, bool is_quoted)
{
    if (is_quoted && op->length >= 2) {
        op->text++;
        op->length -= 2;
    }
    for (size_t i = 0; i < op->length; i++) {
        if (op->text[i] == '\\' || (op->text[i] & 0x80))
            op->action = CZ_OP_OTHER;
    }
}

static cz_status read_spelt(cz_opcodes *input, unsigned char code, cz_op *op, cz_error *err)
{
    CZ_TRY(read_lines(input, forms[code].width, op, err));
    switch (op->action) {
    case CZ_OP_INT:
    case CZ_OP_FLOAT:
    case CZ_OP_GET:
    case CZ_OP_PUT:
        return parse_decimal(op, err);
    case CZ_OP_TEXT:
        parse_escaped(op, code == 'S');
        return CZ_OK;
    default:
        return CZ_OK;
    }
}

cz_status cz_opcodes_next(cz_opcodes *input, cz_op *op, cz_error *err)
{
    const char *bytes = NULL;
    CZ_TRY(take(input, 1, &bytes, err));
    const unsigned char code = (unsigned char)bytes[0];
    const form *its = &forms[code];
    if (its->action == CZ_OP_INVALID)
        return cz_fail(err, CZ_ERR_FORMAT, "0x%02x is no opcode", code);
    *op = (cz_op){.action = its->action, .n_operands = its->n_operands, .integer = its->width};
    if (its->argument == NO_ARGUMENT)
        return CZ_OK;
    if (its->argument == LINES)
        return read_spelt(input, code, op, err);

    CZ_TRY(take(input, its->width, &bytes, err));
    uint64_t bits = cz_little_endian(bytes, its->width);
    if (its->argument == COUNTED)
        return read_counted(input, bits, op, err);
    if (its->argument == DOUBLE) {
        bits = __builtin_bswap64(bits);
        memcpy(&op->number, &bits, sizeof bits);
    }
    op->integer = its->argument == SIGNED ? signed_little_endian(bytes, its->width) : (int64_t)bits;
    return CZ_OK;
}
