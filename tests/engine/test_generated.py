"""Networks, sizes and tiles drawn by Hypothesis, and proof that the oracle sees a wrong overlap."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from gigatrain.engine import oracle
from gigatrain.engine.capture.ops.resample import Taps
from gigatrain.engine.execute.tiles import TileProgram
from gigatrain.engine.ir import geometry
from tests.support.exact import Fn, assert_exact, liven, picture
from tests.support.layers import C, layer


@st.composite
def problem(draw):
    rank = draw(st.sampled_from([2, 2, 3]))
    layers = draw(st.lists(layer(rank), min_size=1, max_size=5))
    end = draw(
        st.sampled_from(
            [lambda m, x: x, lambda m, x: x.sin().mean(), lambda m, x: x.flatten(2).logsumexp(2)]
        )
    )
    first = getattr(nn, f"Conv{rank}d")(1, C, 3, padding=1)
    model = nn.Sequential(first, nn.Tanh(), *layers, Fn(end))
    sides = [draw(st.integers(9, 45 if rank == 2 else 17)) for _ in range(rank)]
    tile = draw(st.integers(4 if rank == 2 else 6, min(sides) - 1))
    return model, picture(draw(st.integers(1, 2)), 1, *sides), tile, draw(st.booleans())


@pytest.mark.slow
@given(problem())
def test_any_network(problem):
    model, x, tile, training = problem
    sizes = []
    hooks = [
        m.register_forward_hook(lambda m, i, out: sizes.append(out.shape[2:]))
        for m in model.modules()
    ]
    try:
        liven(model, x.detach()).train(training)(x.detach())
    except (RuntimeError, ValueError):
        assume(False)  # the image is too small for this network
    for hook in hooks:
        hook.remove()
    assume(all(0 < size.numel() < 1e5 for size in sizes))
    comparison = oracle.compare(model, (x,), tile=tile)
    # A normalisation of a constant map divides rounding errors by the root of its epsilon.
    nudged = oracle.step(model, model, (x * (1 + 1e-15),))
    assume(
        max(
            d.error
            for d in oracle.differences(nudged, oracle.step(model, model, (x,)))
            if d.kind != "buffers"
        )
        < 1e-11
    )
    assert comparison.error <= oracle.TOLERANCE, comparison.worst()


REACHES = {
    geometry.Window: lambda: nn.Conv2d(C, C, 3, 2, 1),
    geometry.AlignedWindow: lambda: nn.AvgPool2d(3, 2),
    geometry.Enlarge: lambda: nn.Upsample(scale_factor=2, mode="bicubic"),
    geometry.Spread: lambda: nn.ConvTranspose2d(C, C, 4, 2, 1),
    geometry.Border: lambda: nn.ReflectionPad2d(2),
    geometry.Mirror: lambda: Fn(lambda m, x: x.flip(2, 3)),
    Taps: lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"),
}


def test_every_kind_of_overlap_is_listed():
    def family(kind):
        return {kind}.union(*map(family, kind.__subclasses__()))

    assert family(geometry.Reach) - {geometry.Reach} == set(REACHES)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("kind", REACHES, ids=lambda kind: kind.__name__)
def test_an_overlap_one_pixel_short_is_caught(kind, side, monkeypatch):
    model, x = nn.Sequential(nn.PReLU(), REACHES[kind]()).double(), picture(1, C, 31, 37)
    assert_exact(model, x, tile=12)
    compute, spoilt = TileProgram._compute_node, []

    def short(self, index, batch, values, *rest):
        """The outermost column of the overlap is missing, and reads as padding."""
        node = self.graph.nodes[index]
        if node.op.reach and type(node.op.reach[-1]) is kind:
            field, (start, stop) = node.fields[0], batch.needed(index)[0][-1]
            if (start > 0, stop < node.op.reach[-1].size)[side]:
                column = (start, stop - 1)[side] - batch.held(field)[0][-1][0]
                values[field] = values[field].index_fill(-1, torch.tensor(column), 0)
                spoilt.append(batch.boxes)
        compute(self, index, batch, values, *rest)

    monkeypatch.setattr(TileProgram, "_compute_node", short)
    comparison = oracle.compare(model, (x,), tile=12)
    assert spoilt
    assert min(comparison.worst(part).error for part in ("outputs", "gradients")) > 1e-3


def test_the_oracle_sees_one_wrong_pixel():
    model, x = nn.Conv2d(C, C, 3).double(), picture(1, C, 31, 37)
    wrong = x.detach().clone()
    wrong[0, 0, 15, 15] += 1e-5
    steps = [oracle.step(model, model, (image,)) for image in (wrong.requires_grad_(), x)]
    assert max(d.error for d in oracle.differences(*steps)) > oracle.TOLERANCE
    assert torch.equal(steps[0]["gradients"]["bias"], steps[1]["gradients"]["bias"])
