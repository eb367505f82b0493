"""torch.compile, before initialize and after it."""

import pytest
import torch

from training import Pair, build, row_loss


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

    options = {"backend": backend, "fullgraph": stage < 3}
    model = Model()
    model.layers[0].requires_grad_(False)
    pair = Pair(torch.compile(model, **options) if when == "before" else model, row_loss, stage)
    if when == "before":
        pair.model, pair.twin = pair.models = model, pair.twin._orig_mod
    elif when == "in place":
        pair.engine.compile(options.pop("backend"), compile_kwargs=options)
    else:
        wrapper = torch.compile(pair.engine if when == "engine" else model, **options)
        pair.loss = lambda given, *rest: row_loss(given if given is pair.twin else wrapper, *rest)
    pair.train()
    pair.require_grad("layers.0", True)
    pair.train()
    assert graphs


@pytest.mark.parametrize(
    ("stage", "when"), [(2, "before"), (2, "engine"), (2, "model"), (3, "before"), (3, "in place")]
)
def test_a_compiled_model_trains(ranks, stage, when):
    ranks(2).run(compiled, stage, when)
