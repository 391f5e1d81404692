"""Makes the planner keep its stores off the GPU."""

from dataclasses import replace

from gigatrain.engine.plan.planner import Planner


def keep_stores_in_ram(monkeypatch):
    plan = Planner._plan
    monkeypatch.setattr(Planner, "_plan", lambda *args: replace(plan(*args), device_store_bytes=0))
