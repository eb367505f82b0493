"""TRL's side of prepare.py, and the data for both.

prepare_peer.py write MODEL FILE CHATS     also prints TRL's folder of templates
prepare_peer.py prepare MODEL FILE TEMPLATE MAX_LENGTH
"""

import importlib.util
import os
import random
import sys
from pathlib import Path

WORDS = (Path(__file__).parents[2] / "demo" / "train.txt").read_text().split()


def write(model: str, path: str, n_chats: str) -> None:
    """One to five exchanges, with answers of up to 300 words."""
    import huggingface_hub
    import pyarrow as pa
    import pyarrow.parquet as pq

    huggingface_hub.snapshot_download(model, allow_patterns=["*.json", "merges.txt"])
    draw = random.Random(0)

    def message(role: str, max_words: int) -> dict[str, str]:
        start = draw.randrange(len(WORDS) - max_words)
        words = WORDS[start : start + draw.randint(5, max_words)]
        return {"role": role, "content": " ".join(words)}

    def chat() -> list[dict[str, str]]:
        turns = [("user", 60), ("assistant", 300)] * draw.randint(1, 5)
        return [message(*turn) for turn in turns]

    pq.write_table(pa.table({"messages": [chat() for _ in range(int(n_chats))]}), path)
    trl = importlib.util.find_spec("trl")
    assert trl and trl.origin
    print(Path(trl.origin).parent / "chat_templates")


def prepare(model: str, path: str, template: str, max_length: str) -> None:
    """With a model that takes no time to make, and a process for each core if the file is large."""
    import datasets
    import pyarrow.compute as pc
    import transformers
    import trl

    data = datasets.load_dataset("parquet", data_files=path, split="train")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    arguments = trl.SFTConfig(
        output_dir=str(Path(path).parent / "out"),
        use_cpu=True,
        bf16=False,
        assistant_only_loss=True,
        chat_template_path=template,
        max_length=int(max_length),
        dataset_num_proc=len(os.sched_getaffinity(0)) if len(data) > 1000 else None,
    )
    trainer = trl.SFTTrainer(
        transformers.LlamaForCausalLM(config),
        arguments,
        train_dataset=data,
        processing_class=tokenizer,
    )
    lengths = pc.list_value_length(trainer.train_dataset.data.column("input_ids"))
    print(f"\n{pc.sum(lengths).as_py()} in all")


if __name__ == "__main__":
    if sys.argv[1] == "write":
        write(*sys.argv[2:])
    else:
        prepare(*sys.argv[2:])
