"""Prepares annotations so that painting them name by name puts smaller shapes on top."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gigatrain.images.masks.annotations.shapes import Annotations, Shape
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.masks.painting import lines_of, painting_order


def _polygons(annotations: Annotations) -> tuple[np.ndarray, list[Shape]]:
    """The connected polygons of all shapes, and the shape that each belongs to."""
    import shapely

    shapes = [shape for shape in annotations.shapes if not shape.area.is_empty]
    areas, owners = shapely.get_parts(np.array([s.area for s in shapes], object), return_index=True)
    return areas, [shapes[k] for k in owners]


def layered(
    annotations: Annotations, values: Mapping[str, int], options: MaskOptions
) -> tuple[Annotations, dict[str, int]]:
    """Prepare annotations and `values` for `rasterised`, which paints later names on top.

    The name with the largest shape comes first. That settles most overlaps. Where a shape would
    still cover a smaller one, as a ring of necrosis does a nest of tumour, that one is cut out.
    """
    import shapely

    if options.version == 1 or len(annotations.names) < 2:
        return annotations, dict(values)
    areas, shapes = _polygons(annotations)
    lines = lines_of((shape.name for shape in shapes), values)
    order = painting_order(shapely.area(areas).tolist(), lines, options)
    areas, shapes = areas[order], [shapes[k] for k in order]
    names = list(dict.fromkeys(shape.name for shape in shapes))
    layers = np.array(lines_of((shape.name for shape in shapes), names))
    holes = defaultdict(list)
    for layer in range(2, len(names) + 1):
        current, earlier = np.flatnonzero(layers == layer), np.flatnonzero(layers < layer)
        first, second = shapely.STRtree(areas[earlier]).query(
            areas[current], predicate="intersects"
        )
        for covering, covered in zip(current[first], earlier[second], strict=True):
            if covered > covering:
                holes[covering].append(areas[covered])
    for k, smaller in holes.items():
        areas[k] = shapely.difference(areas[k], shapely.union_all(smaller))
    cut = tuple(shape._replace(area=area) for shape, area in zip(shapes, areas, strict=True))
    ordered = {name: values[name] for name in names if name in values}
    return replace(annotations, shapes=cut), ordered


def twin(annotations: Annotations) -> str | None:
    """The name of an area whose exact outline is repeated under another name, if there is one."""
    import shapely

    areas, shapes = _polygons(annotations)
    names: dict[bytes, str] = {}
    for outline, shape in zip(shapely.to_wkb(shapely.normalize(areas)), shapes, strict=True):
        if (other := names.setdefault(outline, shape.name)) != shape.name:
            return other
    return None
