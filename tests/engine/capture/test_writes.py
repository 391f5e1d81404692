"""In-place writes, selections by a mask, and tensors that change between forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import note
from hypothesis import strategies as st
from torch import nn

import gigatrain
from gigatrain.engine.backend import checksums
from gigatrain.engine.backend.devices import Budget
from gigatrain.engine.forecast import forecast
from tests.support.programs import (
    assert_as_plain,
    assert_exact_or_refused,
    assert_trains_as_plain,
    image,
    net,
)

# Each changes `h`, a feature map (2, 4, H, W), with the help of the image `x`.
WRITES = [
    "h[:, :2] += 1",
    "h[:, 1:3] *= x[:, :1]",
    "h[:, 0].mul_(3)",
    "h[0, 1] = x[1, 2]",
    "h[:, -1] = 0",
    "h[:, :3][:, 1:].sub_(x[:, :2])",
    "h[..., :2] = 0",
    "h[:, :, :1] *= 2",
    "h[:, :, 1:-1, 2:] = x[:, :1, 2:, :-2]",
    "h[:, :, 3:9] += x[:, :1, :6]",
    "h[:, 2:] = h.mean((2, 3), keepdim=True)[:, :2]",
    "h.copy_(x[:, :1])",
    "v = h[:, :2]; v.transpose_(0, 1); h = h + v[:, :1]",
    "v = h[:, 0]; v.unsqueeze_(1); h = h * v",
    "h[h > 0.2] = 0.2",
    "mask = h > 0; h[mask] = h[mask] * 2",
    "h[h < 0] *= 0.1",
    "h.clamp_(max=0.4)",
    "out = torch.zeros_like(h); out[:, :3] = h[:, 1:]; h = out",
    "out = torch.zeros(h.shape, dtype=h.dtype); out += h; h = out",
]
# These may be refused or gathered.
HARDER_WRITES = [
    "h.permute(0, 2, 3, 1).mul_(2)",
    "v = h[:, :2]; h += 1; h = h + v.mean()",
    "v = h[:, :2]; w = h[:, 1:]; v += 1; h = h + w[:, :1]",
    "h[:, ::2] += 1",
    "h[:, [0, 2]] = 0.5",
    "h[:, :, 4] = 1",
    "h[:, :, ::3] *= 2",
    "h.flatten(2)[:, :, :40] = 0",
    "h.view(2, -1).add_(1)",
    "h[:, :2].transpose_(0, 1)[0].add_(1)",
    "h.data.mul_(2)",
    "h.detach().add_(1)",
    "h.narrow(1, 1, 2).neg_()",
    "h[:, :2] = h[:, 2:]",
    "h[:, :2] += h[:, 2:]",
    "h.unsqueeze(1)[:, 0, 0] += 1",
    "out = torch.zeros(2, 4, 27, 33).double(); out[..., 1:-1, 1:-1] = h; h = out[..., 2:, :-2] * 1",
    "s = h.mean((2, 3), keepdim=True); h = h - s / 2; s += 1; h = h * s",
    "h = h + m.kept; m.kept.add_(h.detach().mean())",
]
ENDS = [
    "y = m.b(h)",
    "y = h",
    "y = torch.zeros(2, 4).double(); y[0] = h[0].mean((1, 2)); y[1] = h[1].amax((1, 2))",
    "y = torch.zeros(()).double(); y += m.b(h).square().mean()",
    "y = x.mean((2, 3)); y[:, 1] = h.mean()",
    "y = torch.empty(2, 4, 2).double(); y[..., 0] = h.sum((2, 3)); y[..., 1].copy_(h.std((2, 3)))",
]
SELECTIONS = [
    "y = h[:, 0][x[:, 0] > 0].mean()",
    "y = h[h > 0].log().sum()",
    "y = h[h > 9].mean().nan_to_num() + h[h > 9].sum()",
    "y = h.masked_select(x[:, :1] > 0).std()",
    "y = h[h < 0].max() - torch.min(h[h > 0]) + h[h > 0].logsumexp(0)",
    "y = h.permute(0, 2, 3, 1)[x[:, 0] > 0].softmax(1).mean(0)",
    "y = h[0][:, x[0, 0] > 0].var(1, unbiased=False)",
    "mask = x > 0; y = F.mse_loss(h[:, :3][mask], x[mask])",
    "mask = x > 0; y = (h[:, :3][mask] - x[mask]).abs().mean()",
    "mask = x[:, 0] > 0; y = F.cross_entropy(h.movedim(1, -1)[mask], x.argmax(1)[mask])",
    "mask = x > 0; y = F.binary_cross_entropy(h[:, :3][mask].sigmoid(), (x[mask] > 1).double())",
    "y = h.mean() * (h[h > 0] > 0.5).any() + (1 - h[h > 0]).mean()",
]
BETWEEN = [
    "pass",
    "call(x + 1)",
    "m.eval()",
    "m.kept.add_(1)",
    "m.kept.data.add_(1)",
    "m.teacher.weight.data.mul_(0.5)",
    "m.teacher.weight.mul_(0.5)",
    "x.numpy()[:] *= 3",
    "x.zero_()",
]


def model_of(*lines):
    def run(m, x):
        names = {"m": m, "x": x, "h": m.a(x * 1) + m.teacher(x * 1), "torch": torch, "F": F}
        exec("\n".join(lines), names)
        return names["y"]

    model = net(run, teacher=nn.Conv2d(3, 4, 1).requires_grad_(False))
    model.register_buffer("kept", torch.zeros((), dtype=torch.float64))
    return model


def program(*lines, between="pass"):
    def run(wrap):
        model, x = model_of(*lines), image()
        y = (call := wrap(model))(x)
        exec(between, {"m": model, "x": x, "call": call})
        (y.sin() * torch.ones((), requires_grad=True)).sum().backward()
        return y, [p.grad for p in model.parameters()], model.kept

    return run


def gathered_at_real_size(*lines):
    x = torch.zeros((), dtype=torch.float64).expand(2, 3, 60000, 60000)
    return forecast(model_of(*lines, "y = y.mean()"), [x], Budget(2**31, 0, 0)).plan.gathered


@pytest.mark.parametrize("line", WRITES)
def test_writes(line):
    assert_as_plain(program(line, ENDS[0]))
    assert not gathered_at_real_size(line, ENDS[0])


@pytest.mark.parametrize("line", ENDS[2:] + SELECTIONS)
def test_preallocated_outputs_and_selections(line):
    assert_as_plain(program(line))
    assert not gathered_at_real_size(line)


@pytest.mark.parametrize(
    "line",
    [
        "y = h[h > 0]",
        "y = h.sum() / len(h[h > 0])",
        "y = h.sum() / h[h > 0].numel()",
        "y = h[h > 0].cumsum(0).sum()",
        "y = h[h > 0].softmax(0).max()",
        "y = h[h > 0][:5].sum()",
        "y = h[h > 0].median()",
        "y = h[h > 0].max(0).indices",
        "y = (h[:, 0][x[:, 0] > 0] * h[:, 1][x[:, 1] > 0]).sum()",
    ],
)
def test_what_needs_the_order_or_the_number_of_a_selection_is_refused(line):
    with pytest.raises(gigatrain.UnsupportedModel, match="selection"):
        gigatrain.stream(model_of(line), tile=12)(image())


@st.composite
def programs(draw):
    writes = draw(st.lists(st.sampled_from(WRITES + HARDER_WRITES), min_size=1, max_size=3))
    end = draw(st.sampled_from(ENDS + SELECTIONS))
    between = draw(st.sampled_from(BETWEEN[:1] * 6 + BETWEEN))
    note(f"{writes}, {end}, {between}")
    return program(*writes, end, between=between), draw(st.integers(7, 20))


@pytest.mark.slow
def test_any_program_is_exact_or_refused():
    assert_exact_or_refused(programs(), least_exact=1 / 3)


@pytest.mark.parametrize("between", BETWEEN[-4:])
def test_what_backward_reads_again_must_not_change(between):
    with pytest.raises(gigatrain.UnsupportedModel, match="modified by an inplace operation"):
        assert_as_plain(program(ENDS[0], between=between))


def test_statistics_that_a_later_call_updates_are_read_as_they_were():
    def run(m, x, pseudo):
        if not pseudo:
            return m.norm(m.a(x)).square().mean()
        with torch.no_grad():
            target = m.norm.eval()(m.a(x).relu())
        m.norm.train()
        return F.mse_loss(m.a(x), target)

    def gradients(wrap):
        call = wrap(model := net(run, norm=nn.BatchNorm2d(4)))
        (call(image(), True) + call(image() + 5, False)).backward()
        return model.a.weight.grad

    assert_as_plain(gradients)


def test_an_input_from_inference_mode():
    def gradient(wrap):
        with torch.inference_mode():
            x = image() * 1
        wrap(model := net(lambda m, x: m.a(x / 2).mean()))(x).backward()
        return model.a.weight.grad

    assert_as_plain(gradient)


def test_a_gradient_through_a_buffer_is_not_lost_in_silence():
    model = model_of("m.kept.add_(h.mean())", ENDS[0])
    y = gigatrain.stream(model, tile=12)(image())
    with pytest.raises(gigatrain.UnsupportedModel, match="wrote into a buffer"):
        (y.sum() + model.kept).backward()
    assert_trains_as_plain(lambda m, x: m.a(x).mean())


@pytest.mark.parametrize("index", [(), (slice(1, None), ..., slice(0, None, 2)), (..., 5)])
def test_a_checksum_sees_one_element_of_any_view_and_nothing_beside_it(index):
    whole = torch.zeros(3, 200, 150).permute(2, 0, 1)
    view = whole[index]
    before = checksums.crc(view)
    kept = view.clone()
    whole.fill_(1), view.copy_(kept)
    assert checksums.crc(view) == before
    view[(-1,) * view.ndim] = 1
    assert checksums.crc(view) != before
