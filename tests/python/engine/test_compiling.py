"""torch.compile, before initialize and after it."""

import pytest
import torch

from training import COMPILES_WHOLE, Pair, build, row_loss


def compiled(stage, when):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = build("mlp")
            self.scale = torch.nn.Parameter(torch.ones(3))

        def forward(self, inputs):
            return (self.layers(inputs.sin()) * self.scale[None]).cos()

    options = {"backend": backend, "fullgraph": stage < 3 and COMPILES_WHOLE}
    model = Model()
    model.layers[0].requires_grad_(False)
    given = torch.compile(model, **options) if when == "before" else model
    pair = Pair(given, row_loss, stage, accumulation=2)
    if when == "before":
        pair.model, pair.twin = pair.models = model, pair.twin._orig_mod
    elif when == "in place":
        pair.engine.compile(options.pop("backend"), compile_kwargs=options)
    else:
        wrapper = torch.compile(pair.engine if when == "engine" else model, **options)
        pair.loss = lambda each, *rest: row_loss(each if each is pair.twin else wrapper, *rest)
    loss = pair.loss

    def loss_after_reset(each, seed, rank):
        if seed == 2 + rank and each is not pair.twin:  # It compiles while .grad has a stand-in.
            torch.compiler.reset()
        return loss(each, seed, rank)

    pair.loss = loss_after_reset
    pair.train(1)
    pair.require_grad("layers.0", True)
    if torch.__version__ < "2.16":  # 2.11 keeps the frozen layer's graph, also without czero.
        torch.compiler.reset()
    pair.train(1)
    assert graphs


@pytest.mark.parametrize(
    ("stage", "when"), [(2, "before"), (2, "engine"), (2, "model"), (3, "before"), (3, "in place")]
)
def test_a_compiled_model_trains(ranks, stage, when):
    ranks(2).run(compiled, stage, when)
