"""Byte counts and lengths, as people and files write them."""

import re

from gigatrain.errors import Error

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_LENGTHS = {
    1e-7: "angstrom",
    1e-6: "nm nanometer",
    1e-3: r"µm μm um micron microns micrometer \u00B5m",  # the last as ImageJ writes it
    1: "mm millimeter",
    10: "cm centimeter",
    1000: "m meter",
}
MILLIMETRES = {name: size for size, names in _LENGTHS.items() for name in names.split()}


def parse_bytes(size: int | float | str) -> int:
    """Read a number of bytes, or text such as "512MiB" (binary) or "24GB" (decimal)."""
    match = _SIZE.fullmatch(f"{size:f}" if isinstance(size, float) else str(size))
    if match is None:
        raise Error(f"{size!r} is not a memory size. Write it like '512MiB' or '24GB'.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def parse_spacing(text: str) -> float | tuple[float, ...]:
    try:
        sizes = tuple(map(float, re.split("[xX×]", text.replace(",", "."))))
    except ValueError:
        raise Error(
            f"'{text}' is not a spacing. Write it in mm, like 0.1 or 2.5x0.7x0.7."
        ) from None
    return sizes[0] if len(sizes) == 1 else sizes


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} {unit}" if count >= 100 or unit == "B" else f"{count:.3g} {unit}"


def format_duration(seconds: float) -> str:
    """A rough time, such as "40 s", "12 min", "3.5 hours" or "6 days"."""
    if seconds < 99:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 99 * 60:
        return f"{seconds / 60:.0f} min"
    count, unit = (seconds / 3600, "hours") if seconds < 48 * 3600 else (seconds / 86400, "days")
    return f"{count:.0f} {unit}" if count >= 10 else f"{count:.2g} {unit}"


def format_shape(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))
