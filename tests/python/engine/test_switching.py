"""requires_grad, switched between the micro-batches of a step."""

import pytest

from training import Pair, build, row_loss


def switch(stage, settings):
    def loss(model, seed, rank):
        micro_batch = seed // pair.engine.world_size % 3
        off = (("0.", "2.weight"), ("4.", "0.bias"), ("2.bias",))[micro_batch]
        for name, parameter in model.named_parameters():
            parameter.requires_grad = not name.removeprefix("module.").startswith(off)
        return row_loss(model, seed)

    pair = Pair(build("mlp"), loss, stage, accumulation=3, **settings)
    pair.train()


@pytest.mark.parametrize(
    ("n_ranks", "stage", "settings"),
    [
        (1, 2, {"zero": {"offload_optimizer": {"device": "cpu"}}}),
        (2, 0, {}),
        (2, 1, {}),
        (2, 2, {}),
        (2, 3, {}),
    ],
)
def test_each_micro_batch_trains_what_is_on(ranks, n_ranks, stage, settings):
    ranks(n_ranks).run(switch, stage, settings)
