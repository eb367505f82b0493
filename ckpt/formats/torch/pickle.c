/* Python memoizes nearly every value, and fetches few of them again. A first pass finds those few,
 * so that the second can forget the others. */
#include "ckpt/formats/torch/pickle.h"

#include <inttypes.h>
#include <string.h>

#include "ckpt/formats/torch/limits.h"
#include "ckpt/formats/torch/opcodes.h"
#include "core/memory.h"

#define MAX_PROTOCOL 5

/* Which of 64 memo keys are ever fetched. */
typedef struct memo_word {
    uint64_t bits;
    size_t first_slot;
} memo_word;

typedef struct machine {
    cz_opcodes input;
    const cz_storage_finder *finder;
    cz_arena *arena;
    size_t n_copies_left;

    memo_word *words;
    size_t n_words;
    size_t words_capacity;
    cz_value **memo;
    size_t n_memoized;

    cz_value **stack;
    size_t height;
    size_t stack_capacity;
    /* Each level of nesting can have a mark open. */
    size_t marks[CZ_PICKLE_MAX_DEPTH + 1];
    size_t n_marks;
} machine;

static cz_status malformed(const char *cause, cz_error *err)
{
    return cz_fail(err, CZ_ERR_FORMAT, "%s", cause);
}

/* Picklers number their memo in order, so a key is small beside the count of instructions. */
static cz_status note_fetch(machine *m, int64_t key, size_t n_opcodes, cz_error *err)
{
    if (key < 0 || (size_t)key > n_opcodes + UINT16_MAX)
        return malformed("it fetches a value that it never stored", err);
    const size_t index = (size_t)key / 64;
    CZ_TRY(CZ_RESERVE(m->words, m->words_capacity, index + 1, err));
    while (m->n_words <= index)
        m->words[m->n_words++] = (memo_word){0};
    m->words[index].bits |= (uint64_t)1 << (key % 64);
    return CZ_OK;
}

/* The first pass. It also applies the limits on size, before anything is built. */
static cz_status plan_memo(machine *m, cz_error *err)
{
    const size_t begin = m->input.position;
    cz_op op = {0};
    for (size_t n_opcodes = 0; op.action != CZ_OP_STOP; n_opcodes++) {
        CZ_TRY(cz_opcodes_next(&m->input, &op, err));
        if (n_opcodes == CZ_PICKLE_MAX_OPCODES || m->input.position - begin > CZ_PICKLE_MAX_NBYTES)
            return cz_fail(err, CZ_ERR_UNSUPPORTED, "it passes the limit of %s or %s opcodes",
                           cz_bytes_text(CZ_PICKLE_MAX_NBYTES).text,
                           cz_count_text(CZ_PICKLE_MAX_OPCODES).text);
        if (op.action == CZ_OP_PROTOCOL && op.integer > MAX_PROTOCOL)
            return cz_fail(err, CZ_ERR_UNSUPPORTED,
                           "its protocol is %" PRId64 ", and the limit is %d", op.integer,
                           MAX_PROTOCOL);
        if (op.action == CZ_OP_GET)
            CZ_TRY(note_fetch(m, op.integer, n_opcodes, err));
        m->n_copies_left += CZ_PICKLE_MAX_COPIES;
    }
    m->input.position = begin;

    size_t n_slots = 0;
    for (size_t i = 0; i < m->n_words; i++) {
        m->words[i].first_slot = n_slots;
        n_slots += (size_t)__builtin_popcountll(m->words[i].bits);
    }
    return CZ_NEW(m->memo, n_slots, err);
}

/* NULL for a key that is never fetched. */
static cz_value **memo_slot(const machine *m, uint64_t key)
{
    const uint64_t bit = (uint64_t)1 << (key % 64);
    if (key / 64 >= m->n_words || !(m->words[key / 64].bits & bit))
        return NULL;
    const memo_word *word = &m->words[key / 64];
    return &m->memo[word->first_slot + (size_t)__builtin_popcountll(word->bits & (bit - 1))];
}

static size_t count_above_mark(const machine *m)
{
    return m->height - (m->n_marks > 0 ? m->marks[m->n_marks - 1] : 0);
}

static cz_status top(const machine *m, cz_value **out, cz_error *err)
{
    if (count_above_mark(m) == 0)
        return malformed("an opcode lacks its operands", err);
    *out = m->stack[m->height - 1];
    return CZ_OK;
}

/* Values that were taken off the stack. They stay in place until the next push. */
typedef struct operands {
    cz_value **values;
    size_t count;
} operands;

static cz_status pop_operands(machine *m, const cz_op *op, operands *out, cz_error *err)
{
    const size_t n_free = count_above_mark(m);
    /* POP takes a mark if that is on top. */
    const bool to_mark = op->n_operands == CZ_TO_MARK || (op->action == CZ_OP_POP && n_free == 0);
    out->count = to_mark ? n_free : (size_t)op->n_operands;
    if (to_mark ? m->n_marks == 0 : out->count > n_free)
        return malformed("an opcode lacks its operands", err);
    m->n_marks -= to_mark;
    m->height -= out->count;
    out->values = m->stack + m->height;
    return CZ_OK;
}

static cz_status open_mark(machine *m, cz_error *err)
{
    if (m->n_marks == CZ_LENGTH(m->marks))
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "its values nest deeper than the limit of %d levels", CZ_PICKLE_MAX_DEPTH);
    m->marks[m->n_marks++] = m->height;
    return CZ_OK;
}

static cz_status memoize(machine *m, uint64_t key, cz_error *err)
{
    cz_value *value = NULL;
    CZ_TRY(top(m, &value, err));
    cz_value **slot = memo_slot(m, key);
    if (slot) {
        value->is_shared = true;
        *slot = value;
    }
    m->n_memoized++;
    return CZ_OK;
}

static cz_status new_scalar(machine *m, int type, const cz_op *op, cz_value **out, cz_error *err)
{
    CZ_TRY(cz_node_new(m->arena, type, out, err));
    if (type == CZ_VALUE_FLOAT)
        (*out)->number = op->number;
    else
        (*out)->integer = op->integer;
    return CZ_OK;
}

/* An object of an unknown class turns out to be a list or a dict when it is filled. */
static cz_status fill(machine *m, cz_value *container, int type, operands in, cz_error *err)
{
    if (container->type == CZ_VALUE_OBJECT)
        container->type = (uint8_t)type;
    if (container->type != type)
        return malformed("it adds items to a value that cannot hold them", err);
    if (type == CZ_VALUE_DICT && in.count % 2 != 0)
        return malformed("a key lacks its item", err);
    return cz_node_append(m->arena, container, in.values, in.count, err);
}

static cz_status fill_top(machine *m, int type, operands in, cz_error *err)
{
    cz_value *container = NULL;
    CZ_TRY(top(m, &container, err));
    return fill(m, container, type, in, err);
}

static cz_status new_container(machine *m, int type, operands in, cz_value **out, cz_error *err)
{
    CZ_TRY(cz_node_new(m->arena, type, out, err));
    return fill(m, *out, type, in, err);
}

static cz_status class_from_lines(machine *m, const cz_op *op, cz_value **out, cz_error *err)
{
    const char *name = (const char *)memchr(op->text, '\n', op->length) + 1;
    const size_t name_offset = (size_t)(name - op->text);
    return cz_class_new(m->arena, op->text, name_offset - 1, name, op->length - name_offset, out,
                        err);
}

static cz_status class_from_stack(machine *m, operands in, cz_value **out, cz_error *err)
{
    const cz_value *module = in.values[0];
    const cz_value *name = in.values[1];
    if (!cz_value_text(module) || !cz_value_text(name))
        return malformed("the name of a class is no text", err);
    return cz_class_new(m->arena, module->text, module->count, name->text, name->count, out, err);
}

static cz_status call(machine *m, cz_value *maker, cz_value *arguments, cz_value **out,
                      cz_error *err)
{
    CZ_TRY(cz_class_call(m->arena, maker, arguments, out, err));
    const size_t n_copied = cz_value_count(*out);
    if (n_copied > m->n_copies_left)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "its calls copy more than the limit of %d items for each opcode",
                       CZ_PICKLE_MAX_COPIES);
    m->n_copies_left -= n_copied;
    return CZ_OK;
}

/* INST and OBJ are how Python 2 called its old-style classes. */
static cz_status call_old_class(machine *m, const cz_op *op, operands in, cz_value **out,
                                cz_error *err)
{
    cz_value *maker = NULL;
    cz_value *arguments = NULL;
    if (op->action == CZ_OP_INST) {
        CZ_TRY(class_from_lines(m, op, &maker, err));
    } else {
        if (in.count == 0)
            return malformed("an opcode lacks its operands", err);
        maker = in.values[0];
        in = (operands){in.values + 1, in.count - 1};
    }
    CZ_TRY(new_container(m, CZ_VALUE_LIST, in, &arguments, err));
    return call(m, maker, arguments, out, err);
}

/* The state of anything but a container, such as a tensor's attributes, is dropped. */
static cz_status set_state(machine *m, cz_value *state, cz_error *err)
{
    cz_value *object = NULL;
    CZ_TRY(top(m, &object, err));
    if (!cz_node_is_container(object)) {
        cz_node_release(m->arena, state);
        return CZ_OK;
    }
    CZ_TRY(cz_node_add_instance(m->arena, object, err));
    object->instance->state = state;
    return cz_node_nest(object, state, err);
}

/* Leaves what is to be pushed, if anything, in `*out`. */
static cz_status execute(machine *m, const cz_op *op, operands in, cz_value **out, cz_error *err)
{
    switch (op->action) {
    case CZ_OP_STOP:
        *out = in.values[0];
        return CZ_OK;
    case CZ_OP_MARK:
        return open_mark(m, err);
    case CZ_OP_DUP:
        CZ_TRY(top(m, out, err));
        (*out)->is_shared = true;
        return CZ_OK;
    case CZ_OP_GET: {
        cz_value **slot = memo_slot(m, (uint64_t)op->integer);
        *out = slot ? *slot : NULL;
        return *out ? CZ_OK : malformed("it fetches a value that it never stored", err);
    }
    case CZ_OP_PUT:
        return memoize(m, (uint64_t)op->integer, err);
    case CZ_OP_MEMOIZE:
        return memoize(m, m->n_memoized, err);
    case CZ_OP_NONE:
        return cz_node_new(m->arena, CZ_VALUE_NONE, out, err);
    case CZ_OP_BOOL:
        return new_scalar(m, CZ_VALUE_BOOL, op, out, err);
    case CZ_OP_INT:
        return new_scalar(m, CZ_VALUE_INT, op, out, err);
    case CZ_OP_FLOAT:
        return new_scalar(m, CZ_VALUE_FLOAT, op, out, err);
    case CZ_OP_TEXT:
        return cz_node_new_text(m->arena, op->text, op->length, out, err);
    case CZ_OP_OTHER:
        return cz_node_new(m->arena, CZ_VALUE_OTHER, out, err);
    case CZ_OP_EXTENSION:
        return cz_node_new(m->arena, CZ_VALUE_OBJECT, out, err);
    case CZ_OP_LIST:
        return new_container(m, CZ_VALUE_LIST, in, out, err);
    case CZ_OP_DICT:
        return new_container(m, CZ_VALUE_DICT, in, out, err);
    case CZ_OP_APPEND:
        return fill_top(m, CZ_VALUE_LIST, in, err);
    case CZ_OP_SET_ITEMS:
        return fill_top(m, CZ_VALUE_DICT, in, err);
    case CZ_OP_GLOBAL:
        return class_from_lines(m, op, out, err);
    case CZ_OP_STACK_GLOBAL:
        return class_from_stack(m, in, out, err);
    case CZ_OP_CALL:
        return call(m, in.values[0], in.values[1], out, err);
    case CZ_OP_INST:
    case CZ_OP_OBJ:
        return call_old_class(m, op, in, out, err);
    case CZ_OP_BUILD:
        return set_state(m, in.values[0], err);
    case CZ_OP_PERSISTENT_ID:
        return cz_load_persistent_id(m->arena, m->finder, in.values[0], out, err);
    case CZ_OP_TEXT_ID:
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "it holds tensors in protocol 0, which PyTorch cannot load either");
    default:
        return CZ_OK;
    }
}

static cz_status run(machine *m, const cz_value **out, cz_error *err)
{
    for (cz_op op = {0}; op.action != CZ_OP_STOP;) {
        operands in;
        cz_value *result = NULL;
        if (m->height == m->stack_capacity)
            CZ_TRY(CZ_RESERVE(m->stack, m->stack_capacity, m->height + 1, err));
        CZ_TRY(cz_opcodes_next(&m->input, &op, err));
        CZ_TRY(pop_operands(m, &op, &in, err));
        CZ_TRY(execute(m, &op, in, &result, err));
        if (result)
            m->stack[m->height++] = result;
        if (m->arena->nbytes + m->height * sizeof *m->stack > CZ_PICKLE_MAX_VALUES_NBYTES)
            return cz_fail(err, CZ_ERR_UNSUPPORTED, "its values take more than the limit of %s",
                           cz_bytes_text(CZ_PICKLE_MAX_VALUES_NBYTES).text);
    }
    *out = m->stack[m->height - 1];
    return CZ_OK;
}

cz_status cz_pickle_read(cz_records *records, size_t record, size_t *position,
                         const cz_storage_finder *finder, cz_arena *arena, const cz_value **out,
                         cz_error *err)
{
    machine m = {.input = {.records = records, .record = record, .position = *position},
                 .finder = finder,
                 .arena = arena};
    cz_error cause;
    cz_status status = plan_memo(&m, &cause);
    if (status == CZ_OK)
        status = run(&m, out, &cause);
    *position = m.input.position;
    free(m.stack);
    free(m.memo);
    free(m.words);
    free(m.input.buffer);

    const char *path = cz_file_path(records->file);
    if (status == CZ_OK)
        return CZ_OK;
    if (status == CZ_ERR_MEMORY || m.input.read_failed)
        return cz_fail(err, status, "%s", cause.message);
    if (status == CZ_ERR_UNSUPPORTED)
        return cz_fail(err, status,
                       "cannot read the pickle in %s: %s; save the tensors alone, with "
                       "torch.save()'s defaults",
                       path, cause.message);
    return cz_fail(err, status, "%s has a damaged pickle: %s (near byte %zu)" CZ_TORCH_DAMAGED,
                   path, cause.message, *position);
}
