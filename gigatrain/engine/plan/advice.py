"""Says which budget would make a step faster, after planning the step with more of each."""

from collections.abc import Callable
from dataclasses import replace

from gigatrain.engine.backend.devices import Budget
from gigatrain.engine.ir.graph import Graph
from gigatrain.engine.plan.plan import Plan
from gigatrain.engine.plan.search import make_plan
from gigatrain.errors import Error
from gigatrain.units import format_bytes

_MORE_RAM = 4  # times the larger of the two budgets
_SPARE = 1.02  # so that a size still suffices once it is rounded
_WORTH_SAYING = 0.1  # the share of the time that is saved


def advice(
    graph: Graph,
    budget: Budget,
    plan: Plan,
    seconds: Callable[[Plan], float] = lambda plan: plan.seconds,
) -> list[str]:
    """A sentence for each budget of which more gives a faster plan, as `seconds` times plans."""
    memory = budget.device + budget.taken
    try:
        with_ram = make_plan(graph, replace(budget, host=_MORE_RAM * max(budget.host, memory)))
        with_memory = make_plan(graph, replace(budget, device=budget.device + memory))
    except Error:  # `plan` may be adapted from another, with stores that a search does not find
        return []
    others = {f"{format_bytes(2 * memory)} on the device": with_memory}
    # A plan that needs no more RAM is only the luck of a new search, if `plan` was adapted.
    if with_ram.host_bytes > budget.host:
        others[f"{format_bytes(_SPARE * with_ram.host_bytes)} of host RAM"] = with_ram
    savings = {more: 1 - seconds(other) / seconds(plan) for more, other in others.items()}
    return [
        f"With a budget of {more}, it would take about {saved:.0%} less time."
        for more, saved in savings.items()
        if saved >= _WORTH_SAYING
    ]
