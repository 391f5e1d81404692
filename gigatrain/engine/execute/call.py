"""Carries out a plan as one autograd node, with a second for its outputs.

Inside the first is a private autograd graph of the small operators and the sweeps. A token passed
from sweep to sweep makes backward run them in reverse order, so stores need not enter autograd.
"""

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gigatrain.engine.backend import devices, internals
from gigatrain.engine.backend.checksums import Checksums
from gigatrain.engine.backend.internals import storage_id
from gigatrain.engine.backend.rank_checks import check_alike
from gigatrain.engine.execute import passes, sampled
from gigatrain.engine.execute.sweep import Shared, SweepRun
from gigatrain.engine.ir.graph import Constant, SmallOp
from gigatrain.engine.plan.plan import Plan, Sample, Sweep
from gigatrain.errors import UnsupportedBackward
from gigatrain.units import format_shape


class Call:
    """One tiled call with its stores. It lives as long as the autograd graph that needs them."""

    def __init__(self, plan: Plan, shared: Shared) -> None:
        self.plan, self.shared, self.graph = plan, shared, shared.graph
        self.retained = self.in_backward = False
        self._reread: list[int] = []  # the small values that backward reads again
        self._checksums = Checksums([], [])
        self.seed = 0  # of the cells that a sampled backward pass draws
        self.trainable = {
            node.index: node.op.tensor
            for node in self.graph.nodes
            if isinstance(node.op, Constant) and node.requires_grad and self.graph.training
        }

    def run(self) -> list[Tensor]:
        """The values of the graph's outputs."""
        if self.graph.training:
            handover = _Handover()
            token = _CallNode.apply(self, handover, *self.trainable.values())
            return list(_OutputNode.apply(handover, token))
        with torch.no_grad():
            return self.forward({}, torch.zeros((), device="cpu"))[0]

    def forward(self, leaves: dict[int, Tensor], token: Tensor) -> tuple[list[Tensor], Tensor]:
        graph = self.graph
        values: dict[int, Any] = {}
        for step in self.plan.steps:
            if isinstance(step, Sweep):
                run = SweepRun(self.shared, step)
                smalls = [values[index] for index in run.small_inputs]
                if step.backward:
                    self._reread = list(dict.fromkeys(self._reread + run.small_inputs))
                token, *results = _SweepNode.apply(self, run, token, *smalls)
                values.update(zip(step.subgraph.reductions, results, strict=True))
                if sample := self.plan.samples.get(step.subgraph.store):  # type: ignore[arg-type]
                    run = SweepRun(self.shared, sample.cells)
                    self._reread = list(dict.fromkeys(self._reread + run.small_inputs))
                    smalls = [values[index] for index in run.small_inputs]
                    token = _SampleNode.apply(self, run, sample, token, *smalls)
                continue
            node = graph.nodes[step]
            if isinstance(node.op, Constant):
                values[step] = leaves.get(step, node.op.tensor)
            elif isinstance(node.op, SmallOp):
                with node.mode.applied(graph.device, graph.training):
                    inputs = [values[index] for index in node.smalls]
                    run_once = partial(node.op.run, inputs)
                    # One that writes or draws may be half done, and cannot be tried again.
                    values[step] = run_once() if node.op.ordered else devices.retry_on_oom(run_once)
        if self.plan.samples:  # after the module's own draws, so that those do not change
            self.seed = int(torch.randint(2**62, (), device="cpu"))
        constants = (node.op for node in graph.nodes if isinstance(node.op, Constant))
        outside, reread = (
            {storage_id(op.tensor) for op in constants},
            [values[i] for i in self._reread],
        )
        self._checksums = Checksums(reread, [storage_id(t) in outside for t in reread])
        return [values[index] for index in graph.outputs], token

    def check_unchanged(self) -> None:
        """Raise if a weight or input that recomputation reads has changed since forward."""
        if changed := self._checksums.changed():
            node = self.graph.nodes[self._reread[changed[0]]]
            raise UnsupportedBackward(
                f"A {format_shape(node.shape)} tensor that layer {node.layer} used has been "
                "modified by an inplace operation since forward, and a tiled backward reads it "
                "again. Update weights and refill inputs after backward, or pass a copy."
            )
        if not self.retained:
            self._checksums = Checksums([], [])

    def feeds_output(self, index: int) -> bool:
        """Whether the gradient of another output passes through this one."""
        node = self.graph.nodes[index]
        start = node.fields[0] if index in self.graph.gathers else index
        reached = {start}
        for later in self.graph.nodes[start:]:
            if later.requires_grad and reached.intersection(later.fields + later.smalls):
                reached.add(later.index)
        return bool(reached.intersection(self.graph.outputs) - {index})

    def free_after(self, sweep: Sweep, backward: bool) -> None:
        if self.retained:
            return
        moment = self.plan.sweeps.index(sweep)
        for index in self.plan.frees[-1 - moment if backward else moment]:
            self.shared.stores.pop(index, None)


class _SweepNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, run: SweepRun, token: Tensor, *smalls: Tensor) -> Any:
        small_values = dict(zip(run.small_inputs, smalls, strict=True))
        results = passes.forward(run, small_values, run.sweep is call.plan.sweeps[-1])
        call.free_after(run.sweep, backward=False)
        ctx.call, ctx.run = call, run
        ctx.smalls = small_values if run.sweep.backward else None
        ctx.set_materialize_grads(False)
        nodes = (call.graph.nodes[index] for index in run.subgraph.reductions)
        ctx.mark_non_differentiable(
            *(value for value, node in zip(results, nodes, strict=True) if not node.requires_grad)
        )
        return token.clone(), *results

    @staticmethod
    def backward(ctx: Any, token: Tensor, *gradients: Tensor | None) -> Any:
        call, run, input_grads = ctx.call, ctx.run, {}
        if not call.in_backward:
            raise UnsupportedBackward(
                "Backward reached a value that a streamed module wrote into a buffer or an "
                "argument. Return that value from the module, or detach it before the write."
            )
        if run.sweep.backward:
            smalls = ctx.smalls
            if not call.retained:
                del ctx.smalls
            pairs = zip(run.subgraph.reductions, gradients, strict=True)
            input_grads = passes.backward(
                run, smalls, {index: g for index, g in pairs if g is not None}
            )
            call.free_after(run.sweep, backward=True)
        return None, None, token, *(input_grads.get(index) for index in run.small_inputs)


class _SampleNode(torch.autograd.Function):
    """The autograd node after a backbone's last sweep, which runs its sampled backward pass."""

    @staticmethod
    def forward(
        ctx: Any, call: Call, run: SweepRun, sample: Sample, token: Tensor, *smalls: Tensor
    ) -> Tensor:
        ctx.inputs = call, run, sample, dict(zip(run.small_inputs, smalls, strict=True))
        return token.clone()

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> Any:
        call, run, sample, smalls = ctx.inputs
        input_grads = sampled.backward(
            run, sample, smalls, call.seed + list(call.plan.samples).index(run.subgraph.store)
        )
        return None, None, None, token, *(input_grads.get(index) for index in run.small_inputs)


@dataclass
class _Handover:
    """The values that pass between `_CallNode` and `_OutputNode`, beside their token."""

    outputs: Sequence[Tensor] = ()
    feeding: Sequence[bool] = ()  # see `Call.feeds_output`
    gradients: Sequence[Tensor | None] = ()


class _CallNode(torch.autograd.Function):
    """The call's autograd node. It returns only a CPU token, so backward stays on this thread.

    A node with a gradient on a GPU runs on another thread, and Ctrl-C would wait for its end.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, handover: _Handover, *tensors: Tensor) -> Tensor:
        first = torch.zeros((), device="cpu", requires_grad=True)
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        with torch.enable_grad():
            outputs, last = call.forward(dict(zip(call.trainable, leaves, strict=True)), first)
        ctx.inner, ctx.handover = (call, [last, *outputs], [first, *leaves]), handover
        ctx.stream = call.shared.space.transfer.current_stream()
        handover.outputs = outputs
        handover.feeding = list(map(call.feeds_output, call.graph.outputs))
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> Sequence[Tensor | None]:
        gradients, ctx.handover.gradients = ctx.handover.gradients, ()
        if ctx.inner is None:
            raise UnsupportedBackward(
                "Trying to backward through a streamed call a second time. Its outputs share one "
                "graph, so add up their losses, or pass retain_graph=True to the first backward."
            )
        call, outputs, leaves = ctx.inner
        call.retained = internals.graph_is_retained()
        starts = zip(outputs, (token, *gradients), strict=True)
        values, seeds = zip(*((v, g) for v, g in starts if g is not None), strict=True)
        with (
            call.shared.space.transfer.on_stream(ctx.stream),
            torch.autograd.set_multithreading_enabled(False),
        ):
            present = [gradient for gradient in gradients if gradient is not None]
            check_alike(call.shared.ranks, "losses", [g is None for g in gradients], present)
            call.shared.ranks.each(call.check_unchanged)
            if not call.retained:
                ctx.inner = None
            call.in_backward = True
            try:
                input_grads = torch.autograd.grad(
                    values, leaves, seeds, call.retained, allow_unused=True
                )
            finally:
                call.in_backward = False
                call.shared.gradients.clear()
        return None, None, *input_grads[1:]


class _OutputNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handover: _Handover, token: Tensor) -> Any:
        outputs, handover.outputs, ctx.handover = handover.outputs, (), handover
        ctx.set_materialize_grads(False)
        results = [output.detach() for output in outputs]
        ctx.feeding = list(map(weakref.ref, itertools.compress(results, handover.feeding)))
        ctx.mark_non_differentiable(
            *(r for r, output in zip(results, outputs, strict=True) if not output.requires_grad)
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Sequence[Tensor | None]:
        if torch.is_grad_enabled():
            raise UnsupportedBackward(
                "A streamed call has no second derivative, so create_graph=True cannot pass "
                "through it. Compute gradient penalties on a crop, with the plain module."
            )
        if any(g is not None and internals.is_batched(g) for g in gradients):
            raise UnsupportedBackward(
                "A streamed call takes one gradient at a time. Leave out vectorize=True or "
                "is_grads_batched=True."
            )
        if any((t := ref()) is not None and internals.is_watched(t) for ref in ctx.feeding):
            raise UnsupportedBackward(
                "An output of the streamed module has a hook or retain_grad, and another output "
                "is computed from it. That part of its gradient stays inside the call. Compute "
                "the later output outside the streamed module."
            )
        ctx.handover.gradients = gradients
        return None, torch.zeros((), device="cpu")
