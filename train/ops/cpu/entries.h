/* The functions of the CPU's cz_ops, whose context is a cz_cpu, and the room that each needs. */
#ifndef CZ_TRAIN_OPS_CPU_ENTRIES_H
#define CZ_TRAIN_OPS_CPU_ENTRIES_H

#include "train/ops/cpu/context.h"

cz_cpu_room cz_cpu_embedding_room(const cz_op_sizes *sizes);
cz_status cz_cpu_embedding(void *context, const cz_tokens *tokens, const cz_embedding_op *op,
                           cz_error *err);
cz_status cz_cpu_embedding_backward(void *context, const cz_tokens *tokens,
                                    const cz_embedding_op *op, const cz_embedding_grads *grads,
                                    cz_error *err);

cz_cpu_room cz_cpu_norm_room(const cz_op_sizes *sizes);
cz_status cz_cpu_norm(void *context, const cz_tokens *tokens, const cz_norm_op *op, cz_error *err);
cz_status cz_cpu_norm_backward(void *context, const cz_tokens *tokens, const cz_norm_op *op,
                               const cz_norm_grads *grads, cz_error *err);

cz_status cz_cpu_linear(void *context, const cz_tokens *tokens, const cz_linear_op *ops,
                        size_t n_layers, cz_error *err);
cz_status cz_cpu_linear_backward(void *context, const cz_tokens *tokens, const cz_linear_op *ops,
                                 const cz_linear_grads *grads, size_t n_layers, cz_error *err);

cz_status cz_cpu_gate(void *context, const cz_tokens *tokens, const cz_gate_op *op, cz_error *err);
cz_status cz_cpu_gate_backward(void *context, const cz_tokens *tokens, const cz_gate_op *op,
                               const cz_gate_grads *grads, cz_error *err);

cz_cpu_room cz_cpu_head_norm_room(const cz_op_sizes *sizes);
cz_status cz_cpu_head_norm(void *context, const cz_tokens *tokens, const cz_head_norm_op *op,
                           cz_error *err);
cz_status cz_cpu_head_norm_backward(void *context, const cz_tokens *tokens,
                                    const cz_head_norm_op *op, cz_gradient weight, cz_error *err);

cz_cpu_room cz_cpu_rotary_room(const cz_op_sizes *sizes);
cz_status cz_cpu_rotary(void *context, const cz_tokens *tokens, const cz_rotary_op *op,
                        cz_error *err);

cz_cpu_room cz_cpu_attention_room(const cz_op_sizes *sizes);
cz_status cz_cpu_attention(void *context, const cz_tokens *tokens, const cz_attention_op *op,
                           cz_error *err);
cz_status cz_cpu_attention_backward(void *context, const cz_tokens *tokens,
                                    const cz_attention_op *op, const cz_attention_grads *grads,
                                    cz_error *err);

cz_status cz_cpu_pool(void *context, const cz_tokens *tokens, const cz_pool_op *op, cz_error *err);
cz_status cz_cpu_pool_backward(void *context, const cz_tokens *tokens, const cz_pool_op *op,
                               const cz_pool_grads *grads, cz_error *err);

cz_cpu_room cz_cpu_head_room(const cz_op_sizes *sizes);
cz_status cz_cpu_head(void *context, const cz_tokens *tokens, const cz_head_op *op, cz_error *err);

cz_status cz_cpu_example_loss(void *context, const cz_tokens *tokens, const cz_example_loss_op *op,
                              cz_error *err);

#endif
