"""An estimate as text for people, and as JSON for programs."""

import json

from tqdm import tqdm

from gigatrain.report.plan import Report
from gigatrain.report.plan_text import plan_lines
from gigatrain.units import format_bytes, format_duration


def as_json(report: Report) -> str:
    times = () if report.get("card") else ("step_seconds", "epoch_seconds", "total_seconds")
    measured = ["machine", *(key for key in times if key in report)]
    return json.dumps(report | {"measured": measured}, indent=2)


def as_text(report: Report) -> str:
    lines = ["This machine (measured)"]
    for device in report["machine"]["devices"]:
        free, total = format_bytes(device["free_bytes"]), format_bytes(device["total_bytes"])
        lines.append(f"  {device['name']}: {free} free of {total}")
    if sides := report.get("untiled_sides"):
        lines += [
            "",
            f"With {format_bytes(sides['budget_bytes'])}, the largest untiled training image is",
        ]
        lines += [
            f"  {name}: {side}×{side} pixels"
            for name, side in sides.items()
            if name != "budget_bytes"
        ]
        lines += ["Larger images are tiled. For a plan, give a config, or --model and --size."]
        return "\n".join(lines)
    budget = {name: format_bytes(size) for name, size in report["budget"].items()}
    target = report.get("card") or report["planned_for"]
    lines += [
        "",
        f"A training step of {report['model']} in {report['precision']}, planned for {target}",
        "  budgets: {device} on the device, {host} of RAM, {scratch} of scratch".format(**budget),
    ]
    if report["small_unet"]:
        lines += [
            "  This is the small built-in U-Net, with widths 16, 32, 64 and 128. For another size,",
            "  add model.args.widths=[64,128,256,512,1024], or give your own network as --model.",
        ]
    if (count := report["devices_per_image"]) > 1:
        lines += [f"  for each of {count} devices that share an image: --devices-per-image {count}"]
        if not report["sweeps"]:
            lines += [
                "  Each computes all of this image, since sharing it would take longer.",
                "  With --devices-per-image 1, each takes an image of its own.",
            ]
    if report["batch"] > 1:
        lines += [f"  for a batch of {report['batch']} images in one call"]
    return "\n".join(lines + plan_lines(report) + _time_lines(report))


def whole_run(report: Report) -> str:
    """The start of a sentence on the time of `fit`."""
    epochs, folds = report["epochs"], report["folds"]
    length = f"{epochs} epoch{'s' * (epochs > 1)}"
    length = "a schedule that train.hours shortens" if report["shortened"] else length
    length += f" in each of {folds} folds" if folds > 1 else ""
    return f"The whole run, with {length}, takes about {format_duration(report['total_seconds'])}"


def _time_lines(report: Report) -> list[str]:
    lines, card = [], report.get("card")
    if report["step_flops"] is None or (card and report["step_seconds"] is None):
        lines.append("This model needs real pixels to run, so its work is unknown. Use --probe.")
    elif card:
        lines.append(
            f"Times are computed from the data sheet of the {card}, and are rough. "
            "With fewer CPU cores, the GPU waits for data."
        )
    if seconds := report.get("epoch_seconds"):
        time = tqdm.format_interval(seconds) if seconds >= 60 else f"{seconds:.2g} s"
        count = report["epoch_devices"]
        where = f" on {count} devices" if count > 1 else ""
        source = "computed" if card else "measured on a probe, then scaled"
        which = "The first epoch" if "cached_step_flops" in report else "An epoch"
        lines.append(f"{which} takes about {time}{where} ({source})")
        lines.append(whole_run(report))
    elif report["median"] and not card:
        lines.append("For the time of the whole run, add --probe, or a GPU as in --card rtx4090.")
    return ["", *lines] if lines else []
