"""Modules that pool all of a case's vectors at once."""

import csv
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import torch
from torch import nn

import gigatrain
from gigatrain.data.samples import ScaledImage, Unscaled
from gigatrain.disk_cache import user_cache
from gigatrain.engine import oracle
from gigatrain.engine.backend.tracker import Tracker
from gigatrain.features.files import open_features
from gigatrain.features.vectors import Vectors
from gigatrain.images.intensity import Tones
from gigatrain.images.storage.arrays import InMemory
from gigatrain.models.aggregator import Aggregated
from gigatrain.tasks.pooled.aggregating import Aggregation, Member
from gigatrain.tasks.pooled.replay import summaries
from tests.support.aggregators import PLACED, error_of, network, session_of, slide
from tests.support.pooled import keep_three_slides, step_of

POOLS = """
import torch
from torch import nn

class Mean(nn.Module):
    seen = []

    def __init__(self, in_features):
        super().__init__()
        self.linear = nn.Linear(in_features, in_features)

    def forward(self, vectors, coords):
        if type(vectors) is torch.Tensor:
            self.seen.append((vectors.detach().clone(), coords))
        return vectors.mean(0)

class Rows(Mean):
    def forward(self, vectors, coords):
        return vectors

class Broken(Mean):
    def forward(self, vectors):
        return vectors
"""


@pytest.mark.parametrize(
    ("pooling", "counts"), [("transformer", [1]), (PLACED, [2]), (PLACED, [1, 2])]
)
def test_tiles_match_a_bag_by_hand(pooling, counts):
    model = network(pooling)
    cases = [[slide(5 - n, 4 + count, n + count) for n in range(count)] for count in counts]
    session = session_of(model, tile=32)
    assert error_of(model, cases, session) <= oracle.TOLERANCE
    call = Aggregation(model).calls(cases, session)[-1]
    assert session.plan(call.function, call.images).tiles > 1


def test_a_sampled_backward_pass_that_draws_every_patch_is_exact():
    model, cases = network("transformer"), [[slide(4, 5, 0)]]
    session = session_of(model, tile=32)
    assert error_of(model, cases, session, samples=20) <= oracle.TOLERANCE
    assert error_of(model, cases, session, samples=2) > 1e-3


def test_glass_takes_no_room():
    model, member = network("transformer"), slide(6, 7, 0)
    session = session_of(model, tile=32)
    call = Aggregation(model).calls([[member]], session)[-1]
    assert (
        call.images[1].shape[0]
        == np.count_nonzero(member.source.image[0, :, :][::16, ::16] < 255) + 1
    )
    assert session.plan(call.function, call.images).untiled.output_shapes[0][1] < 6 * 7 / 2


def of_vectors(count, width):
    model = Aggregated(nn.Identity(), "transformer", None, True, width, 2)
    vectors = Vectors("many.h5", count, width)
    return model, [[Member(vectors, Unscaled(vectors, None, 0))]]


def test_the_transformer_takes_50000_vectors_in_linear_memory():
    needs = []
    for count in (5_000, 50_000):
        model, cases = of_vectors(count, 1024)
        session, aggregation = session_of(model, memory="2GiB"), Aggregation(model)
        (call,) = aggregation.calls(cases, session)
        needs.append(session.plan(call.function, call.images).device_bytes)
    assert 8 * needs[0] < needs[1] < 10 * needs[0]
    with pytest.raises(gigatrain.Error, match=r"50,000 vectors take .* data\.patches"):
        aggregation.pooled(cases, session_of(model, memory="500MiB"))


def test_a_batch_takes_the_memory_of_one_case():
    (model, cases), budget = of_vectors(2000, 256), 52 * 2**20
    with Tracker() as tracker:
        Aggregation(model).pooled(cases * 3, session_of(model, memory=budget)).sum().backward()
    assert budget / 2 < tracker.peak <= budget


def test_a_replay_takes_several_rows_of_a_call():
    layer, parts = nn.Linear(2, 3), [torch.randn(2, 2), torch.randn(3, 2)]
    gradients = [
        torch.autograd.grad(rows.square().sum(), layer.weight)
        for rows in (summaries(layer, lambda n: layer(parts[n]), 2), layer(torch.cat(parts)))
    ]
    torch.testing.assert_close(*gradients)


def seen_in(step, training):
    """The vectors and coordinates that the aggregator gets for the first training slide."""
    step.set_mode(training)
    case, seen = step.sampler.cases[0], step.module.aggregator.module.seen
    step.losses(step.example(case)) if training else step.validate(step.study.whole(case))
    return seen[-1]


def test_cached_and_drawn_vectors_have_the_coordinates_of_the_whole_image(run):
    keep_three_slides()
    Path("pools.py").write_text(POOLS)
    shared = "model.pooling=pools.py:Mean model.patch=16 model.standardize=false data.augment=false"
    vectors, coords = seen_in(step_of(shared), False)
    assert coords.amin(0).tolist() <= [30, 20] and coords[:, 0].max() > coords[:, 1].max()
    frozen = f"{shared} model.tune=none"
    torch.testing.assert_close(seen_in(step_of(frozen), False), (vectors, coords))
    for settings in (shared, frozen):
        drawn, places = seen_in(step_of(f"{settings} data.patches=5"), True)
        at = torch.cdist(places, coords).min(1)
        assert len(drawn) == 5 and not at.values.any()
        torch.testing.assert_close(drawn, vectors[at.indices])


def test_a_feature_file_gives_its_coordinates_in_the_encoders_pixels(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["features"], file["coords"] = np.ones((2, 3)), [[448, 0], [896, 1344]]
        file["coords"].attrs.update(patch_size=224, patch_size_level0=448)
    torch.save(torch.ones(2, 3), tmp_path / "a.pt")
    assert open_features(tmp_path / "a.h5").vectors.coords().tolist() == [[224, 0], [448, 672]]
    assert open_features(tmp_path / "a.pt").vectors.coords() is None


@pytest.mark.parametrize(
    ("pooling", "message"),
    [
        ("pools.py:Rows", r"returns \(64, 64\) for 64 vectors"),
        ("pools.py:Broken", r"must take vectors \(N, 64\), and coords"),
        ("transmil", "'transformer' or a factory"),
    ],
)
def test_a_wrong_aggregator_is_refused(run, pooling, message):
    Path("pools.py").write_text(POOLS)
    with pytest.raises(gigatrain.Error, match=message):
        step_of(f"model.pooling={pooling}")


@pytest.mark.slow
def test_the_gradient_gives_the_heatmap_of_mean_pooling(run):
    keep_three_slides()
    Path("pools.py").write_text(POOLS)
    run("fit run.yaml model.pooling=mean output=mean")
    run("fit run.yaml model.pooling=pools.py:Mean model.start_from=mean train.lr=1e-12 output=own")
    maps, tables = [], []
    for name in ("mean", "own"):
        run(f"predict 3.tiff --model {name} --output {name}-out")
        maps.append(tifffile.imread(f"{name}-out/3/contributions.ome.tif"))
        (row,) = csv.DictReader(Path(f"{name}-out/predictions.csv").read_text().splitlines())
        tables.append(float(row["prob_b"]))
    assert np.isnan(maps[0]).any() and tables[0] == pytest.approx(tables[1], abs=1e-6)
    np.testing.assert_allclose(*maps, atol=1e-5)

    for mark in (user_cache() / "trusted").iterdir():
        mark.unlink()
    assert "pools.py:Mean, which you have not" in run("predict 3.tiff --model own", fails=True)


def test_volumes_of_one_size_share_a_call():
    model = Aggregated(nn.Conv3d(1, 4, 2, 2), "transformer", None, False, 4, 2, rank=3).double()
    model.stride, x = 2, torch.randn(2, 1, 6, 8, 10)
    images = [ScaledImage(InMemory(one.numpy()), Tones((0,), (1,), clip=False), 0) for one in x]
    cases = [[Member(image.normalized(0, 1), image)] for image in images]
    session, aggregation = session_of(model, tile=4), Aggregation(model)
    assert [call.batch for call in aggregation.calls(cases, session)] == [1, 1, 2]
    each = [model.aggregator(y.flatten(1).T, None)[0] for y in model.backbone(x.double())]
    torch.testing.assert_close(aggregation.pooled(cases, session), torch.cat(each))
    assert aggregation.rows(cases[0][0], session)[-1, 4:].tolist() == [8, 6, 4]
