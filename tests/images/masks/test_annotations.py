import json
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import pytest
import shapely
import shapely.geometry

from gigatrain.errors import Error
from gigatrain.images.masks.annotations import (
    files,
    is_annotation,
    layered,
    raster,
    rasterised,
    read_annotations,
)
from gigatrain.images.masks.options import MaskOptions
from tests.support.annotations import asap, feature, halo, imagescope, ndpa, ndpa_outline, square
from tests.support.slides import noise, sample, write_slide


@pytest.fixture
def read(tmp_path):
    def read(content, encoding="utf-8"):
        path = tmp_path / "drawn"
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        assert is_annotation(path)
        return read_annotations(path)

    return read


def painted(annotations, values=None, extent=(20, 20), **options):
    return rasterised(annotations, values or {"a": 1}, extent, **options)[0]


def boxes(*items, outside=0):
    out = np.full((20, 20), outside)
    for value, x0, y0, x1, y1 in items:
        out[y0:y1, x0:x1] = value
    return out


@pytest.mark.parametrize(
    "name",
    """camelyon16_tumor_076.xml asap-pointset.xml imagescope_example.xml qupath05.geojson
    qupath_cells_list.geojson qupath-brush.json""".split(),
)
def test_samples_match_their_reference(name):
    path = sample(f"annotations/{name}")
    expected = json.loads(sample("expected.json").read_text())[f"annotations/{name}"]
    assert is_annotation(path)
    shapes = read_annotations(path).shapes
    assert len(shapes) == expected["shapes"]
    assert Counter(f"{s.kind}|{s.name.replace('unclassified', 'None')}" for s in shapes) == {
        key.removesuffix("|neg=0"): n for key, n in expected["by_type_and_class"].items()
    }
    if "vertices" not in expected:
        content = json.loads(path.read_text())
        items = content if isinstance(content, list) else content.get("features", [content])
        for shape, item in zip(shapes, items, strict=True):
            assert shape.area.equals(shapely.geometry.shape(item["geometry"]))
        return
    lists = [e for e in ElementTree.parse(path).iter() if e.tag in ("Coordinates", "Vertices")]
    assert sum(map(len, lists)) == expected["vertices"]
    for shape, items in zip(shapes, lists, strict=True):
        outline = shapely.Polygon([(float(e.get("X")), float(e.get("Y"))) for e in items])
        assert shape.area.is_valid
        area = 0 if shape.kind == "PointSet" else outline.area
        assert shape.area.area == pytest.approx(area, rel=1e-9 if outline.is_valid else 0.01)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: [f], lambda f: {"type": "FeatureCollection", "features": [f]}]
)
def test_geojson_with_holes_and_parts(read, wrap):
    parts = [[square(1, 2, 9, 12), square(3, 4, 5, 7)], [square(12, 0, 25, 3)]]
    found = painted(read(wrap(feature(parts, kind="MultiPolygon"))))
    assert (found == boxes((1, 1, 2, 9, 12), (0, 3, 4, 5, 7), (1, 12, 0, 20, 3))).all()


def test_class_names_and_shapes_without_area(read):
    derived = feature([square(0, 0, 2, 2)])
    derived["properties"]["classification"] = {"names": ["Tumor", "Positive"]}
    found = read(
        [
            derived,
            feature([square(4, 4, 6, 6)], None),
            feature([[0, 0], [9, 9], [0, 9]], "ruler", "LineString"),
            feature([3, 3], "marker", "Point"),
            feature([[[0, 0], [5, 5], [9, 9], [0, 0]]], "flat"),
        ]
    )
    assert found.names == ["Tumor: Positive", "unclassified"] and len(found.shapes) == 5
    mask = painted(found, {"Tumor: Positive": 1, "unclassified": 2})
    assert (mask == boxes((1, 0, 0, 2, 2), (2, 4, 4, 6, 6))).all()


def test_a_file_without_shapes_is_all_outside(read):
    for content in [], asap(), imagescope(("a", [])):
        mask = rasterised(read(content), {"a": 1}, (4, 5), outside=255)
        assert (mask[:] == 255).all() and not mask._coarse_foreground((2, 2)).any()


def test_asap_order_decimal_commas_and_cut_outs(read):
    found = read(
        asap(
            ("_2", "Spline", square(4, 4, 6, 8)),
            ("_0", "Polygon", square("1,2", 2, "10,4", 12)),
            ("None", "Rectangle", [(14, 14), (18, 16)]),
            ("dots", "PointSet", square(0, 0, 20, 20)),
        )
    )
    mask = painted(found, {"_0": 1, "_2": 0, "unclassified": 3}, outside=255)
    expected = boxes((1, 1, 2, 10, 12), (0, 4, 4, 6, 8), (3, 14, 14, 18, 16), outside=255)
    assert (mask == expected).all()
    assert painted(found, {"_2": 0, "_0": 1, "unclassified": 3})[5, 5] == 1


def test_imagescope_negatives_cut_only_their_own_layer(read):
    regions = [
        (0, 1, square(4, 4, 12, 12)),
        (1, 0, square(2, 2, 14, 14)),
        (0, 0, square(6, 6, 8, 8)),
        (4, 0, [(0, 0), (20, 20)]),
    ]
    found = read(imagescope(("a", regions), ("", [(0, 0, square(10, 0, 20, 20))])))
    expected = boxes((2, 10, 0, 20, 20), (1, 2, 2, 14, 14), (0, 4, 4, 10, 12), (2, 10, 4, 12, 12))
    expected[6:8, 6:8] = 1
    assert (painted(found, {"Layer 2": 2, "a": 1}) == expected).all()


def test_imagescope_ellipse(read):
    y, x = np.mgrid[:20, :20] + 0.5
    expected = ((x - 10) / 8) ** 2 + ((y - 9) / 5) ** 2 < 1
    assert (painted(read(imagescope(("a", [(2, 0, [(18, 4), (2, 14)])])))) == expected).all()


def test_outlines_that_cross_themselves_keep_all_they_enclose(read):
    bow_tie = painted(read(feature([[[0, 0], [20, 20], [20, 0], [0, 20]]])))
    assert bow_tie[10, 2] and bow_tie[10, 17] and not bow_tie[2, 10]
    twice = square(1, 1, 15, 15) + [[1, 1]] + square(3, 3, 12, 12) + [[3, 3]]
    assert (painted(read(feature([twice]))) == boxes((1, 1, 1, 15, 15))).all()


def test_bounds_move_only_qupath_coordinates(read):
    options = {"scale": (2, 4), "bounds": (6, 8)}
    qupath = painted(read(feature([square(0, 0, 16, 10)])), **options)
    assert (qupath == boxes((1, 2, 3, 6, 8))).all()
    other = painted(read(asap(("a", "Polygon", square(0, 0, 16, 10)))), **options)
    assert (other == boxes((1, 0, 0, 4, 5))).all()


@pytest.fixture
def scattered(read):
    rng = np.random.default_rng(0)
    outlines = rng.uniform(-10, 210, (60, 1, 2)) + rng.normal(size=(60, 7, 2)) * rng.choice(
        [1, 15], (60, 1, 1)
    )
    return read([feature([o.tolist()], "abc"[i % 3]) for i, o in enumerate(outlines)])


def test_pixel_centres_decide_in_any_region_thread_or_copy(scattered, monkeypatch):
    monkeypatch.setattr(raster, "_BLOCK", 50)
    values = {"c": 3, "a": 1, "b": 2}
    y, x = np.mgrid[:131, :97] + 0.5
    expected = np.zeros((131, 97), np.uint8)
    for shape in sorted(scattered.shapes, key=lambda shape: list(values).index(shape.name)):
        expected[shapely.contains_xy(shape.area, x * 2.1, y * 1.5)] = values[shape.name]
    assert set(expected.flat) == {0, 1, 2, 3}
    mask = pickle.loads(pickle.dumps(rasterised(scattered, values, (131, 97), (1.5, 2.1))))
    assert (mask[0] == expected).all()
    ends = np.sort(np.random.default_rng(1).integers(97, size=(60, 2, 2))).tolist()
    regions = [tuple(slice(lo, hi + 1) for lo, hi in spans) for spans in ends]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda at: (mask[0, *at] == expected[at]).all(), regions))


def test_each_pixel_goes_to_the_smallest_shape_that_covers_it(scattered):
    values = {"c": 3, "a": 1, "b": 2}
    y, x = np.mgrid[:200, :200] + 0.5
    parts = [(part, s.name) for s in scattered.shapes for part in shapely.get_parts(s.area)]
    expected = np.zeros((200, 200), np.uint8)
    for part, name in sorted(parts, key=lambda item: -item[0].area):
        expected[shapely.contains_xy(part, x, y)] = values[name]
    by_size = painted(*layered(scattered, values, MaskOptions.new()), (200, 200))
    by_line = painted(*layered(scattered, values, MaskOptions(version=1)), (200, 200))
    assert (by_size == expected).all() and (by_line != expected).any()
    assert (by_line == painted(scattered, values, (200, 200))).all()


def test_a_nest_inside_a_hole_is_kept_and_equal_shapes_go_by_their_lines(read):
    rings = ("a", 0, 20), ("hole", 4, 16), ("a", 8, 12), ("b", 8, 12)
    found = read([feature([square(lo, lo, hi, hi)], name) for name, lo, hi in rings])
    for values, top in ({"hole": 0, "b": 2, "a": 1}, 1), ({"a": 1, "b": 2, "hole": 0}, 2):
        expected = boxes((1, 0, 0, 20, 20), (0, 4, 4, 16, 16), (top, 8, 8, 12, 12))
        assert (painted(*layered(found, values, MaskOptions.new())) == expected).all()


def test_shapes_that_share_an_edge_through_centres_neither_overlap_nor_part(read):
    found = read(
        [feature([[[0, 0], [20, 0], [20, 20]]], "a"), feature([[[0, 0], [20, 20], [0, 20]]], "b")]
    )
    one, other = painted(found, {"a": 1, "b": 2}), painted(found, {"b": 2, "a": 1})
    assert one.all() and (one == other).all()


@pytest.mark.parametrize("cells", [(7, 9), (40, 33), (200, 200)])
def test_coarse_foreground_has_every_touched_cell_and_no_distant_one(scattered, cells):
    mask = rasterised(scattered, {"b": 0, "c": 255, "a": 1}, (200, 200))
    marked = mask._coarse_foreground(cells)
    y, x = np.nonzero(mask[0] == 1)
    assert len(y) and marked[y * cells[0] // 200, x * cells[1] // 200].all()
    area = shapely.union_all([shape.area for shape in scattered.shapes if shape.name == "a"])
    shapely.prepare(area)
    (y, x), (h, w) = np.indices(cells), 200 / np.array(cells)
    touched = shapely.intersects(area, shapely.box(x * w, y * h, (x + 1) * w, (y + 1) * h))
    near = shapely.intersects(area, shapely.box(x * w - w, y * h - h, (x + 2) * w, (y + 2) * h))
    assert marked[touched].all() and near[marked].all()


def test_far_vertices_and_huge_extents_cost_nothing(read):
    mask = rasterised(read(feature([square(-1e9, -1e9, 1e9, 50_000)])), {"a": 1}, (10**5, 10**5))
    assert mask[0, 49_999:50_001, 70_000].tolist() == [1, 0]
    assert mask._coarse_foreground((5, 5)).all(1).tolist() == [True, True, True, False, False]


def test_unmapped_names_and_another_slides_file_are_errors(read):
    with pytest.raises(Error, match=r"drawn has shapes named 'Stroma'.*data\.labels"):
        painted(read(feature([square(0, 0, 2, 2)], "Stroma")))
    with pytest.raises(Error, match=r"drawn has all its shapes outside the image.*20×20"):
        painted(read(feature([square(50, 50, 60, 60)])))


ACCENTED_XML = '<?xml version="1.0" encoding="UTF-8"?>' + asap(("é", "Polygon", square(0, 0, 2, 2)))
ACCENTED_JSON = json.dumps(feature([square(0, 0, 2, 2)], "é"), ensure_ascii=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_encodings(read, encoding):
    assert read(ACCENTED_XML, encoding).names == read(ACCENTED_JSON, encoding).names == ["é"]


def test_blank_lines_and_comments_in_xml(read):
    text = ACCENTED_XML.replace("<Coordinates>", "<Coordinates><!-- checked --><?viewer x?>")
    assert read("\r\n" + text).names == ["é"]


def test_windows_1252_must_be_declared(read):
    assert read(ACCENTED_XML.replace("UTF-8", "windows-1252"), "cp1252").names == ["é"]
    for text in ACCENTED_XML, ACCENTED_JSON:
        with pytest.raises(Error, match=r"drawn cannot be read.*saved as UTF-8"):
            read(text, "cp1252")


def test_a_declared_encoding(read):
    xml = '<?xml version="1.0" encoding="GBK"?>' + asap(("肿瘤", "Polygon", square(0, 0, 2, 2)))
    assert read(xml, "gbk").names == ["肿瘤"]


def test_halo(read):
    text = halo(
        ("Rectangle", 0, [(0, 0), (10, 10)]),
        ("Polygon", 1, square(2, 2, 5, 5)),
        ("Polygon", 0, square(12, 0, 16, 4)),
        ("Polygon", 0, [(0, 12), (10, 15), (20, 12)]),  # a line
        ("Ruler", 0, [(0, 0), (20, 20)]),
        ("Pin", 0, [(18, 18)]),
    )
    assert (
        painted(read(text)) == boxes((1, 0, 0, 10, 10), (0, 2, 2, 5, 5), (1, 12, 0, 16, 4))
    ).all()
    (oval,) = read(halo(("Ellipse", 0, [(0, 0), (20, 10)]))).shapes
    assert oval.area.area == pytest.approx(50 * np.pi, rel=1e-4)
    capped = halo(("Polygon", 0, square(0, 0, 9, 9))).replace("Negative", 'HasEndcaps="1" Negative')
    assert read(capped).names == []


def test_ndpa(read):
    circle = '<annotation type="circle"><x>-50</x><y>70</y><radius>10</radius></annotation>'
    found = read(
        ndpa(
            ("closed", ndpa_outline(square(0, 0, 10, 20))),
            ("nearly", ndpa_outline([*square(0, 0, 10, 10), (0, 1)], closed=0)),
            ("line", ndpa_outline(square(0, 0, 10, 10), closed=0)),
            ("", ndpa_outline(square(0, 0, 5, 5))),
            ("round", circle),
            ("pin", '<annotation type="pin"><x>1</x><y>2</y></annotation>'),
            ("saved view", ""),
        )
    )
    areas = {"closed": 200, "nearly": 100, "line": 0, "#ff0000": 25, "round": 314.16, "pin": 0}
    assert {s.name: s.area.area for s in found.shapes} == pytest.approx(areas, rel=1e-4)
    assert found.shapes[4].area.bounds == pytest.approx((-60, 60, -40, 80))


REFUSED = {
    "other HALO type": (halo(("Blob", 0, [(1, 2)])), "region 1.*'Blob'"),
    "other NDPA type": (ndpa(("a", '<annotation type="blob"/>')), "annotation 1.*'blob'"),
    "other NDPA unit": (ndpa(("a", "<coordformat>pixels</coordformat>")), "'pixels' is unknown"),
    "other XML": ("<annotations><ndpviewstate/></annotations>", "unknown dialect"),
    "other layers": ("<Annotations><Annotation><Path/></Annotation></Annotations>", "unknown"),
    "other children": ("<Annotations><Shape/></Annotations>", "<Shape>"),
    "other regions": (imagescope(("a", [("Polygon", 0, [])])), "region 1.*unknown dialect"),
    "other ASAP type": (asap(("a", "Blob", [])), "annotation 1.*'Blob'"),
    "other JSON": ('{"positive": [], "negative": []}', "unknown dialect"),
    "other list": ('[{"vertices": []}]', "unknown dialect"),
    "short JSON": ('[{"type": "Fea', "cut short"),
    "short XML": (asap()[:-5], "cut short"),
    "word": (asap(("a", "Polygon", [("one", 2)])), "'one' is not a number"),
    "flat list": (feature([[1, 2, 3]]), "pairs of numbers"),
    "NaN": (feature([square(0, 0, float("nan"), 1)]), "not a number within"),
    "huge": (feature([square(0, 0, 1e300, 1)]), "not a number within"),
    "entities": ('<!DOCTYPE a [<!ENTITY x "y">]><Annotations>&x;</Annotations>', "entities"),
    "external entities": ('<!DOCTYPE a [<!ENTITY x SYSTEM "a.txt">]><a>&x;</a>', "entities"),
    "unknown encoding": ('<?xml version="1.0" encoding="runes"?><a/>', "runes"),
    "deep XML": ("<a>" * 10**4, "nested"),
    "deep JSON": ("[" * 10**5, "nested"),
    "deep geometry": ('{"type":"GeometryCollection","geometries":[' * 99 + "]}" * 99, "nested"),
}


@pytest.mark.parametrize(("content", "cause"), REFUSED.values(), ids=REFUSED)
def test_refusals_name_the_file_and_the_cause(read, content, cause):
    with pytest.raises(Error, match=f"drawn cannot be read as annotations.*{cause}.*Export"):
        read(content)


def test_size_limit(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 50)
    with pytest.raises(Error, match=r"drawn has .* may have 50 B"):
        read(feature([square(0, 0, 2, 2)]))


def test_images_and_empty_files_are_not_annotations(tmp_path):
    (tmp_path / "empty.xml").touch()
    slide = write_slide(tmp_path / "slide.json", noise(64, 64))
    for path in slide, tmp_path, tmp_path / "empty.xml", tmp_path / "absent.xml":
        assert not is_annotation(path)
        with pytest.raises(Error, match=path.name):
            read_annotations(path)
