"""`verify` tells an exact engine from one with a mistake."""

from gigatrain.engine.ir import geometry


def test_verify_passes_and_can_fail(run, monkeypatch):
    assert "Exact" in run("verify run.yaml model.name=nets.py:Net")
    covered = geometry.Window.covered
    monkeypatch.setattr(
        geometry.Window,
        "need",
        lambda self, lo, hi: geometry.clip(
            covered(self, lo, hi)[0] + 1, covered(self, lo, hi)[1], self.size
        ),
    )
    assert "is off by" in run("verify run.yaml", fails=True)
