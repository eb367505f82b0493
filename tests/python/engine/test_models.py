"""Real architectures, on every number of ranks and in every stage, against one process."""

import pytest

from training import Pair, build, token_loss

KINDS = ["gpt2", "llama", "roberta", "t5"]


def matches(kind, stage, **more):
    Pair(build(kind), token_loss, stage, **more).train().engine.destroy()


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n_ranks", [1, 2, 3])
def test_matches_one_process(ranks, n_ranks, kind, stage):
    ranks(n_ranks).run(matches, kind, stage, accumulation=1 + (stage + KINDS.index(kind)) % 2)
