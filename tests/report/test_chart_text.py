"""Charts take any text that a table may hold."""

from xml.etree import ElementTree

from gigatrain.report.drawing import draw
from gigatrain.tasks.charts import LineChart


def test_a_chart_is_valid_xml_whatever_its_text():
    svg = draw(LineChart("", "grade\x0b1\x1b <&", {"a": ([0, 1], [0, 1])})).svg
    assert "grade\ufffd1\ufffd <&" in ElementTree.fromstring(svg).itertext()
