"""The Trainer's first step, for start.py. Usage: start_peer.py MODEL ROWS_FILE ROWS OUT"""

import json
import sys
from pathlib import Path

import transformers

model, rows_file, rows, out, *flags = sys.argv[1:]
examples = [json.loads(line) for line in Path(rows_file).read_text().splitlines()]
arguments = transformers.TrainingArguments(
    out,
    per_device_train_batch_size=int(rows),
    max_steps=1,
    logging_steps=1,
    save_strategy="no",
    use_cpu=True,
    bf16="--bf16" in flags,
    disable_tqdm=True,
)
transformers.Trainer(
    transformers.AutoModelForCausalLM.from_pretrained(model),
    arguments,
    train_dataset=[row | {"labels": row["input_ids"]} for row in examples],
).train()
