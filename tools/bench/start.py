"""From the command to the line that logs step 1, with distilgpt2 in the cache."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

from harness import Command, child_environment, command_text, python
from results import FAST_ALLOCATOR, Row, Sample, Setting, speed_up, take_turns
from step import BF16, distilgpt2


def until_first_step(command: Command) -> Sample:
    environment = child_environment(
        None, {**FAST_ALLOCATOR, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    )
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    ) as child:
        assert child.stdout
        ends = [time.perf_counter() for line in child.stdout if "grad_norm" in line]
    if child.returncode != 0 or not ends:
        sys.exit(f"{command_text(command)} logged no step")
    return Sample([ends[0] - start])


def rows(setting: Setting) -> Iterator[Row]:
    trainer = distilgpt2(setting)
    trainer.run(1, "--save_strategy", "no")  # It fills the cache.
    commands = {
        "ours": trainer.command(1, *BF16, "--save_strategy", "no"),
        "peer": python(
            "peers/start_peer.py",
            trainer.model,
            trainer.rows_file,
            trainer.rows,
            setting.folder / "peer",
            *BF16,
        ),
    }
    contenders = {name: partial(until_first_step, command) for name, command in commands.items()}
    samples = take_turns(contenders, setting.rounds)
    yield speed_up(
        "From the command to the end of step 1", samples["ours"], "Trainer", samples["peer"], 5
    )
