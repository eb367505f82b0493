"""`czero prepare` as users call it. zero_train reads the rows, so that they are read in one way
only, and starts _worker.py for what needs the libraries."""

import sys
from typing import NoReturn

from czero import _programs

_USAGE = """\
usage: czero prepare --model_name_or_path MODEL (--train_file FILE | --dataset_name NAME)
                     [--output_file ROWS.jsonl] [zero_train's flags]

Reads, checks and tokenizes the data of a run of zero_train, without loading the weights. It takes
Parquet, Arrow, the hub's data sets, tool calls and any chat template. zero_train does the same by
itself, and both keep the result for later runs, in $CZERO_CACHE or else $HF_HOME/czero.

  --output_file FILE   Also write the rows to train on, as input_ids and labels. zero_train reads
                       those without Python.

`zero_train --help` has the other flags, under Data.

  czero prepare --model_name_or_path Qwen/Qwen3-0.6B --dataset_name trl-lib/Capybara
  czero prepare --model_name_or_path my-model --train_file chats.parquet \\
      --chat_template_path tools.jinja --output_file rows.jsonl"""


def main(arguments: list[str]) -> NoReturn:
    if arguments == ["--worker"]:
        from czero._prepare import _worker

        _worker.main()
    if not arguments or {"-h", "--help"} & set(arguments):
        print(_USAGE, file=sys.stdout if arguments else sys.stderr)
        sys.exit(0 if arguments else 2)
    _programs.become("zero_train", ["--prepare_only=true", *arguments])
