"""An estimate for people, and for programs."""

import json
from collections.abc import Callable

from tqdm import tqdm

from gigatrain.runs.figures import Report
from gigatrain.units import format_bytes, format_shape

_LISTED_SWEEPS = 12


def as_json(report: Report) -> str:
    measured = ["machine", *(key for key in ("step_seconds", "epoch_seconds") if key in report)]
    return json.dumps(report | {"measured": measured}, indent=2)


def as_text(report: Report) -> str:
    lines = ["This machine (measured)"]
    for device in report["machine"]["devices"]:
        free, total = format_bytes(device["free_bytes"]), format_bytes(device["total_bytes"])
        lines.append(f"  {device['name']}: {free} free of {total}")
    if sides := report.get("untiled_sides"):
        lines += [
            "",
            f"With {format_bytes(sides['budget_bytes'])}, plain PyTorch trains on up to (computed)",
        ]
        lines += [
            f"  {name}: {side}×{side} pixels"
            for name, side in sides.items()
            if name != "budget_bytes"
        ]
        lines += ["Larger images are tiled. For a plan, give a config, or --model and --size."]
        return "\n".join(lines)
    budget = {name: format_bytes(size) for name, size in report["budget"].items()}
    lines += [
        "",
        "A training step of {model} in {precision}, planned for {planned_for}".format(**report),
        "  budgets: {device} on the device, {host} of RAM, {scratch} of scratch".format(**budget),
    ]
    if (count := report["devices_per_image"]) > 1:
        lines += [f"  for each of {count} devices that share an image: --devices-per-image {count}"]
    lines += plan_lines(report)
    if "epoch_seconds" in report:
        time = tqdm.format_interval(report["epoch_seconds"])
        lines += ["", f"An epoch takes about {time} (measured on a probe, then scaled)"]
    return "\n".join(lines)


def plan_lines(report: Report) -> list[str]:
    cases = (
        {"largest": report, "median": report["median"]} if report.get("median") else {"": report}
    )
    lines = ["", *_table(_rows(cases))]
    if report["sweeps"]:
        lines += ["", f"The plan for {report['image']}", *_table(_sweep_rows(report["sweeps"]))]
    else:
        lines += ["", "It fits whole, and runs as plain PyTorch."]
    return lines + [f"  A feature map is gathered whole for {why}" for why in report["gathered"]]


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
        *(size(f"  {part}", part) for part in first["breakdown"]),
        size("stores in host RAM", "host_bytes"),
        size("stores on scratch disk", "scratch_bytes"),
        size("resident size of the process", "process_bytes"),
        row("FLOPs over plain training", lambda case: f"{case['work_ratio']:.2f}×"),
    ]
    if "step_seconds" in first:
        rows.append(
            row("seconds a step (measured on a probe)", lambda case: f"{case['step_seconds']:.1f}")
        )
    return rows


def _sweep_rows(sweeps: list[Report]) -> list[list[str]]:
    rows = [["up to layer", "tile", "grid", "computed", "memory", "stored"]]
    for sweep in sweeps[:_LISTED_SWEEPS]:
        shapes = (format_shape(tuple(sweep[key])) for key in ("tile", "grid"))
        sizes = (format_bytes(sweep[key]) for key in ("tile_bytes", "stored_bytes"))
        rows.append([sweep["up_to"], *shapes, str(sweep["tiles"]), *sizes])
    if len(sweeps) > _LISTED_SWEEPS:
        rows.append([f"and {len(sweeps) - _LISTED_SWEEPS} more sweeps: see --json", *[""] * 5])
    return rows


def _table(rows: list[list[str]]) -> list[str]:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  " + "   ".join([title.ljust(first), *map(str.rjust, cells, others)]).rstrip()
        for title, *cells in rows
    ]
