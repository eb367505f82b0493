"""The C library words some remedies for the programs or for C. This words them for Python."""

import re

_CONVERT = "convert_zero_checkpoint_to_fp32_state_dict"

# In order. Of Python's readers only that function takes all of zero_to_fp32's choices, so a remedy
# names it where the function that the user has called may lack the argument.
_PHRASES = {
    "`zero_to_fp32 CHECKPOINT OUTPUT --base MODEL`": f"{_CONVERT}(CHECKPOINT, OUTPUT, base=MODEL)",
    "zero_to_fp32 --allow_missing": f"{_CONVERT}(allow_missing=True)",
    "zero_to_fp32 --allow_mismatch": f"{_CONVERT}(allow_mismatch=True)",
    "with zero_to_fp32": f"with {_CONVERT}()",
    "--allow_mismatch": f"allow_mismatch=True in {_CONVERT}()",
    "--strip_prefix": f"`strip_prefix` in {_CONVERT}()",
    "--allow_missing": "allow_missing=True",
    "--exclude_frozen_parameters": "exclude_frozen_parameters=True",
    "--merge_lora": "merge_lora=True",
    "--base MODEL": "base=MODEL",
    "--base": "`base`",
    "--tag": "`tag`",
    "(--device cpu)": '(device="cpu" in initialize)',
    "there, or give it with cz_config_fill()": "there",
    "there, or to zero_train's --lr_scheduler_kwargs": "there",
    "and give zero_train --pipeline_stages": "since czero has no pipelines under PyTorch",
}
# Whole words only: a path may hold a flag's letters, as the hub's "models--base--tiny" does.
_PATTERN = re.compile(rf"(?<!\S)(?:{'|'.join(map(re.escape, _PHRASES))})(?![\w/-])")


def in_pythons_terms(message: str) -> str:
    return _PATTERN.sub(lambda found: _PHRASES[found[0]], message)
