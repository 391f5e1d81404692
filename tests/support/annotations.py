"""Annotation files in each viewer's format."""


def square(x0, y0, x1, y1):
    return [[x0, y0], [x1, y0], [x1, y1], [x0, y1]]


def feature(coordinates, name="a", kind="Polygon"):
    return {
        "type": "Feature",
        "geometry": {"type": kind, "coordinates": coordinates},
        "properties": {"classification": {"name": name}} if name else {},
    }


def asap(*annotations):
    text = ""
    for group, kind, points in annotations:
        rows = [f'<Coordinate Order="{i}" X="{x}" Y="{y}"/>' for i, (x, y) in enumerate(points)]
        text += f'<Annotation Type="{kind}" PartOfGroup="{group}"><Coordinates>'
        text += "".join(rows[::2] + rows[1::2]) + "</Coordinates></Annotation>"
    return f"<ASAP_Annotations><Annotations>{text}</Annotations></ASAP_Annotations>"


def imagescope(*layers):
    text = ""
    for number, (name, regions) in enumerate(layers, start=1):
        text += f'<Annotation Id="{number}" Name="{name}"><Regions>'
        for kind, negative, points in regions:
            text += f'<Region Type="{kind}" NegativeROA="{negative}"><Vertices>'
            text += "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
            text += "</Vertices></Region>"
        text += "</Regions></Annotation>"
    return f"<Annotations>{text}</Annotations>"


def halo(*regions):
    return imagescope(("a", regions)).replace("<Vertex ", "<V ")


def ndpa(*views):
    text = "".join(
        f"<ndpviewstate><title>{t}</title><lens>5</lens>{a}</ndpviewstate>" for t, a in views
    )
    return f"<annotations>{text}</annotations>"


def ndpa_outline(points, closed=1):
    text = "".join(f"<point><x>{x}</x><y>{y}</y></point>" for x, y in points)
    inner = f"<closed>{closed}</closed><pointlist>{text}</pointlist>"
    return f'<annotation type="freehand" color="#FF0000">{inner}</annotation>'
