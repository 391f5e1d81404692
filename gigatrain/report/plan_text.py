"""The numbers of a plan as text tables, for `estimate-memory` and for the report."""

import re
import textwrap
from collections.abc import Callable

from tqdm import tqdm

from gigatrain.report.plan import COSTLY, Report
from gigatrain.units import format_bytes, format_shape

_LISTED_SWEEPS = 12
_LISTED_LAYERS = 3
_PART_NAMES = {"stores": "stored feature maps"}


def plan_lines(report: Report) -> list[str]:
    cases = (
        {"largest": report, "median": report["median"]} if report.get("median") else {"": report}
    )
    lines = ["", *_table(_rows(cases))]
    if report["sweeps"]:
        lines += ["", "Passes over the tiles", *_table(_sweep_rows(report["sweeps"]))]
    else:
        lines += ["", "The whole image fits the budget, so it runs as plain PyTorch."]
    lines += [f"  A feature map is gathered whole for {why}" for why in report["gathered"]]
    lines += [
        "  Backward is sampled: about {drawn} of {cells} cells".format(**sample)
        for sample in report["sampled"]
    ]
    lines += [f"  {sentence}" for sentence in report.get("advice", ())]
    costly = report["statistics"] and report["work_ratio"] > COSTLY
    return lines + (_about_statistics(report["statistics"]) if costly else [])


def _about_statistics(layers: list[str]) -> list[str]:
    named = ", ".join(layers[:_LISTED_LAYERS])
    if len(layers) > _LISTED_LAYERS:
        named += f" and {len(layers) - _LISTED_LAYERS} more (see --json)"
    text = (
        f"The extra work comes from layers that take a statistic of the whole image: {named}. "
        "Each needs a pass of its own, which starts again from the last stored feature map. "
        "A network without such layers needs no such passes: frozen BatchNorm "
        "(model.batchnorm: frozen) or LayerNorm over channels (model.norm: layer, ConvNeXt) in "
        "place of InstanceNorm and GroupNorm, a backbone without squeeze-and-excitation (ResNet, "
        "ConvNeXt), or this backbone on each patch alone (model.patch)."
    )
    return ["", *textwrap.wrap(text, 96, break_on_hyphens=False)]


def _rows(cases: dict[str, Report]) -> list[list[str]]:
    def row(title: str, cell: Callable[[Report], str]) -> list[str]:
        return [title, *(cell(case) for case in cases.values())]

    def size(title: str, key: str) -> list[str]:
        return row(title, lambda case: format_bytes((case | case["breakdown"])[key]))

    first = next(iter(cases.values()))
    rows = [
        ["Computed", *cases],
        row("pixels", lambda case: format_shape(case["size"])),
        row("of which foreground", lambda case: f"{case['foreground_share']:.0%}"),
        size("untiled, it would need", "untiled_bytes"),
        row("largest untiled batch that fits", lambda case: str(case["untiled_batch"])),
        size("on the device", "device_bytes"),
        *(size(f"  {_PART_NAMES.get(part, part)}", part) for part in first["breakdown"]),
        size("feature maps in host RAM", "host_bytes"),
        size("feature maps on scratch disk", "scratch_bytes"),
        size("resident size of the process", "process_bytes"),
        row("FLOPs of a step", lambda case: _format_flops(case["step_flops"])),
        *(
            [row("  once its features are cached", lambda c: _format_flops(c["cached_step_flops"]))]
            if "cached_step_flops" in first
            else []
        ),
        row("FLOPs over plain training", lambda case: f"{case['work_ratio']:.2f}×"),
    ]
    if any(case["foreground_share"] < 1 for case in cases.values()):
        rows.append(row("  on the foreground alone", _format_foreground_work))
    if first.get("step_seconds") is not None:
        source = "computed" if first.get("card") else "measured on a probe"
        rows.append(row(f"seconds a step ({source})", _format_seconds))
    if first.get("cores_needed"):
        rows.append(row("CPU cores to feed each GPU", lambda case: str(case["cores_needed"])))
    return rows


def _format_flops(count: int | None) -> str:
    if count is None:
        return "unknown"
    return re.sub(r"(?<=\d)(?=[a-zA-Z])", " ", tqdm.format_sizeof(count, "FLOP"))


def _format_foreground_work(case: Report) -> str:
    ratio = case["foreground_work_ratio"]
    return "unknown" if ratio is None else f"{ratio:.2f}×"


def _format_seconds(case: Report) -> str:
    seconds = case["step_seconds"]
    return f"{seconds:.1f}" if seconds >= 1 else f"{seconds:.2g}"


def _sweep_rows(sweeps: list[Report]) -> list[list[str]]:
    rows = [["up to layer", "tile", "grid", "tiles run", "memory", "stored"]]
    for sweep in sweeps[:_LISTED_SWEEPS]:
        shapes = (format_shape(tuple(sweep[key])) for key in ("tile", "grid"))
        sizes = (format_bytes(sweep[key]) for key in ("tile_bytes", "stored_bytes"))
        rows.append([sweep["up_to"], *shapes, str(sweep["tiles"]), *sizes])
    if len(sweeps) > _LISTED_SWEEPS:
        rows.append([f"and {len(sweeps) - _LISTED_SWEEPS} more passes: see --json", *[""] * 5])
    return rows


def _table(rows: list[list[str]]) -> list[str]:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  " + "   ".join([title.ljust(first), *map(str.rjust, cells, others)]).rstrip()
        for title, *cells in rows
    ]
