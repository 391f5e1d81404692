"""`export`, whose files are read in a process that cannot import gigatrain."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import gigatrain
from gigatrain.commands.export import command
from gigatrain.commands.export.command import export
from gigatrain.commands.export.interface import with_lora_merged
from gigatrain.store.saving import begin, save_card, save_weights
from tests.support.encoders import VIT, save_timm, save_transformers
from tests.support.pooled import keep_three_slides, step_of

SIZES = (64, 64), (45, 131), (97, 40)
OUTSIDE = """
import sys, torch
sys.modules["gigatrain"] = sys.modules["peft"] = None
import timm, transformers

for folder, (x, expected) in torch.load("patches.pt").items():
    if folder.startswith("timm"):
        features = timm.create_model(f"local-dir:{folder}/encoder", pretrained=True).eval()(x)
    else:
        features = transformers.AutoModel.from_pretrained(f"{folder}/encoder")(x).pooler_output
    torch.testing.assert_close(features, expected, rtol=1e-4, atol=1e-5)
for folder, pairs in torch.load("images.pt").items():
    model = torch.export.load(f"{folder}/model.pt2").module()
    for x, expected in pairs:
        torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-5)
"""
ODD = """
from torch import nn

class Odd(nn.Conv2d):
    def __init__(self, by):
        super().__init__(3, 2, 1)
        self.by = by

    def forward(self, x):
        y = super().forward(x).mean((2, 3))
        return -y if (x.max() > 0 if self.by == "value" else x.shape[2] % 16 == self.by) else y
"""


def untrained(name, settings):
    """A run with random weights, also in its adapters."""
    step = step_of(f"{settings} output={name}")
    for key, parameter in step.module.named_parameters():
        if "lora_B" in key:
            nn.init.normal_(parameter, std=0.2)
    folder = Path(name)
    (folder / "model").mkdir(parents=True)
    begin(step.study.spec, step.study.dataset.cases)
    save_weights(folder, step.network)
    save_card(step.study.spec, step.study.task, step.network, 1)
    return folder


@pytest.mark.slow
@torch.no_grad()
def test_exports_give_our_outputs_without_gigatrain(cohort, monkeypatch):
    Path("run.yaml").write_text(Path("cohort.yaml").read_text().replace("small.py:pooled", "tiny"))
    save_timm(Path("vit"), args=VIT | {"depth": 1})
    save_transformers(Path("dino"))
    settings = {
        "unet": "task=segmentation model.name=unet model.args.widths=[2,3]",
        "timm": "model.name=./vit model.tune=lora",
        "transformers": "model.name=./dino model.tune=lora",
    }
    images, patches = {}, {}
    for name, own in settings.items():
        module = gigatrain.load(folder := untrained(name, own)).module
        if name == "transformers":  # its program would take long, and show nothing new
            monkeypatch.setattr(command, "_interfaces", lambda *_: ())
        else:
            inputs = [torch.randn(1, 3, *size) for size in SIZES]
            images[f"{name}-out"] = [(x, module(x)) for x in inputs]
        if name != "unet":
            patches[f"{name}-out"] = (x := torch.randn(2, 3, 32, 32)), module.backbone.encoder(x)
        assert "model.json" in cohort(f"export {folder} --output {name}-out")
    torch.save(images, "images.pt")
    torch.save(patches, "patches.pt")
    done = subprocess.run([sys.executable, "-c", OUTSIDE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    card = json.loads(Path("timm-out/model.json").read_text())
    assert card["classes"] == ["a", "b"] and card["preprocessing"]["mean"] == [0.7, 0.6, 0.65]


@pytest.mark.parametrize(
    ("by", "message"),
    [(0, "would not take 1024"), ("value", "line 11 depends on a tensor's values")],
)
def test_a_network_that_branches_is_refused(run, by, message):
    keep_three_slides()
    Path("odd.py").write_text(ODD)
    folder = untrained("odd", f"model.name=odd.py:Odd model.args.by={by}")
    with pytest.raises(gigatrain.Error, match=message):
        export(folder, Path("out"), False)
    assert [file.name for file in Path("out").iterdir()] == [".gigatrain-export"]


def test_a_file_that_differs_never_replaces_an_export(run, monkeypatch):
    def spoiled(module):
        merged = with_lora_merged(module)
        merged.bias = nn.Parameter(merged.bias + 0.01)
        return merged

    keep_three_slides()
    Path("odd.py").write_text(ODD)
    folder = untrained("odd", "model.name=odd.py:Odd model.args.by=16")  # which no size leaves over
    export(folder, Path("out"), False)
    before = Path("out/model.pt2").read_bytes()
    monkeypatch.setattr(command, "with_lora_merged", spoiled)
    with pytest.raises(gigatrain.Error, match="differs from the run's"):
        export(folder, Path("out"), False)
    assert Path("out/model.pt2").read_bytes() == before
