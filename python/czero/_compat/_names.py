"""Which of DeepSpeed's names czero has, beyond those of its own public modules."""


def _from(module: str, names: str) -> dict[str, str]:
    return {name: f"{module}:{name}" for name in names.split()}


_COMM = {
    **_from(
        "torch.distributed",
        """ProcessGroup ReduceOp all_gather all_gather_into_tensor all_gather_object all_reduce
        all_to_all all_to_all_single barrier broadcast broadcast_object_list destroy_process_group
        gather get_backend get_global_rank get_rank get_world_size irecv is_available isend
        monitored_barrier new_group recv reduce reduce_scatter reduce_scatter_tensor scatter
        send""",
    ),
    **_from("czero._compat._connecting", "init_distributed is_initialized"),
    "get_local_rank": "czero.distributed:local_rank",
}
_ACCELERATOR = _from("czero._compat._accelerator", "get_accelerator")
_ADAMS = _from("czero._compat._adam", "DeepSpeedCPUAdam FusedAdam")
_CHECKPOINTING = _from(
    "czero._compat._activations",
    "checkpoint configure is_configured non_reentrant_checkpoint reset",
)
_FULL_VALUES = _from(
    "czero._compat._full_values",
    """safe_get_full_fp32_param safe_get_full_grad safe_get_full_optimizer_state
    safe_get_local_fp32_param safe_get_local_grad safe_get_local_optimizer_state
    safe_set_full_fp32_param safe_set_full_grad safe_set_full_optimizer_state
    safe_set_local_fp32_param safe_set_local_grad safe_set_local_optimizer_state""",
)
_LEAF_MODULES = _from(
    "czero._compat._leaf_modules",
    """get_z3_leaf_modules set_z3_leaf_module set_z3_leaf_modules unset_z3_leaf_modules
    z3_leaf_module""",
)
_LOGGING = _from("czero._compat._logging", "log_dist logger")
_PARTITIONING = {
    **_from("czero.zero", "GatheredParameters Init"),
    **_from("czero._compat._partitioning", "ZeroParamStatus register_external_parameter"),
}

# For each module under `deepspeed` and `czero`, its names and where each is defined.
MODULES: dict[str, dict[str, str]] = {
    "": {**_ACCELERATOR, **_LOGGING},
    "accelerator": _ACCELERATOR,
    "accelerator.real_accelerator": _ACCELERATOR,
    "checkpoint": {},
    "checkpoint.utils": _from("czero._compat._saving", "clone_tensors_for_torch_save"),
    "checkpointing": _CHECKPOINTING,
    "comm": _COMM,
    "comm.comm": _COMM,
    "launcher": {},
    "launcher.runner": _from("czero._run._remote", "DEEPSPEED_ENVIRONMENT_NAME"),
    "ops": {},
    "ops.adam": _ADAMS,
    "ops.adam.cpu_adam": _from("czero._compat._adam", "DeepSpeedCPUAdam"),
    "ops.adam.fused_adam": _from("czero._compat._adam", "FusedAdam"),
    "runtime": {},
    "runtime.activation_checkpointing": {},
    "runtime.activation_checkpointing.checkpointing": _CHECKPOINTING,
    "runtime.base_optimizer": {"DeepSpeedOptimizer": "czero.optimizer:Optimizer"},
    "runtime.engine": _from("czero.engine", "DeepSpeedEngine"),
    "runtime.lr_schedules": _from("czero._compat._adam", "VALID_LR_SCHEDULES"),
    "runtime.zero": _PARTITIONING,
    "runtime.zero.partition_parameters": {
        **_PARTITIONING,
        **_from("czero._compat._partitioning", "zero_wrapper_for_fp_tensor_constructor"),
    },
    "utils": {**_FULL_VALUES, **_LEAF_MODULES, **_LOGGING},
    "utils.logging": _LOGGING,
    "utils.tensor_fragment": _FULL_VALUES,
    "utils.zero_to_fp32": {},
    "zero": _PARTITIONING,
}

# What differs under the name `deepspeed`.
OVERRIDES = {
    "deepspeed.initialize": "czero._run._initializing:initialize",
    "deepspeed.__version__": "czero._compat._version:DEEPSPEED_VERSION",
    **{
        f"deepspeed.utils.zero_to_fp32.{name}": f"czero._compat._lightning:{name}"
        for name in ("get_model_state_file", "get_optim_files")
    },
}
