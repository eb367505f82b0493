"""The scripts in examples/, on two ranks with tiny models."""

import runpy
import sys
from pathlib import Path

import torch
import transformers

from training import VOCABULARY, build

EXAMPLES = Path(__file__).parents[3] / "examples"
WORDS = [f"w{index}" for index in range(VOCABULARY - 5)]


def write_model(kind, folder):
    tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *WORDS]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(vocabulary, model_max_length=16).save_pretrained(folder)
    build(kind).save_pretrained(folder)


def run_example(name, *arguments):
    sys.argv = [name, *map(str, arguments), "--steps", "3", "--learning_rate", "1e-2"]
    runpy.run_path(str(EXAMPLES / name))["main"]()


def find_changes(before, after):
    """For each parameter's name, whether it differs between two models' folders."""
    old, new = (transformers.AutoModel.from_pretrained(folder) for folder in (before, after))
    pairs = zip(old.named_parameters(), new.parameters(), strict=True)
    return {name: not torch.equal(first, second) for (name, first), second in pairs}


def train(ranks, folder, kind, script, data, *options):
    model, file, output = folder / "model", folder / "data", folder / "out"
    ranks(1).run(write_model, kind, model)
    file.write_text(data)
    ranks(2).run(run_example, script, model, file, output, *options)
    return ranks(1).run(find_changes, model, output)[0]


def test_freeze_by_index_trains_the_rest(ranks, tmp_path):
    options = ("--frozen", 9, "--block_size", 8)
    changes = train(ranks, tmp_path, "gpt2", "freeze_by_index.py", " ".join(WORDS), *options)
    assert list(changes.values()) == [False] * 9 + [True] * (len(changes) - 9)


def test_sentence_similarity_trains_all_but_the_pooler(ranks, tmp_path):
    rows = [f"w{i} w{i + 1},w{2 * i},{i % 2}" for i in range(16)]
    data = "\n".join(["sentence1,sentence2,score", *rows])
    changes = train(ranks, tmp_path, "encoder", "sentence_similarity.py", data)
    assert [name for name in changes if not changes[name]] == [
        "pooler.dense.weight",
        "pooler.dense.bias",
    ]
