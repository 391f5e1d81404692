"""Parses an annotation file into JSON values or an XML tree, with limits on size and depth."""

import io
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from defusedxml import ElementTree, EntitiesForbidden

from gigatrain.errors import Error
from gigatrain.images.masks.annotations.shapes import MAX_DEPTH, TOO_DEEP, Malformed, points
from gigatrain.units import format_bytes

MAX_BYTES = 2**29
_HEAD = 4096
# The first character, after any byte order mark, white space and zero bytes of UTF-16.
_XML = re.compile(rb"[\xef\xbb\xbf\xfe\xff\0\s]*<")
_JSON = re.compile(rb"[\xef\xbb\xbf\xfe\xff\0\s]*[{\[]")
_DECLARED_ENCODING = re.compile(rb"""<\?xml\s[^>]*?encoding\s*=\s*["']([\w.-]+)""")


def is_annotation(path: str | Path) -> bool:
    """Whether the file starts like JSON or XML, and so is not an image."""
    try:
        with Path(path).open("rb") as file:
            head = file.read(_HEAD)
    except OSError:
        return False
    # Text has no run of three zero bytes, while the headers of images do.
    return bool(_XML.match(head) or _JSON.match(head)) and b"\0\0\0" not in head


def parsed(path: Path) -> list | dict | Element:
    """The content of a JSON or XML file. Each parser finds the encoding by its own standard."""
    try:
        size = path.stat().st_size
        if size > MAX_BYTES:
            raise Error(
                f"{path} has {format_bytes(size)}, and an annotation file may have "
                f"{format_bytes(MAX_BYTES)}. Export it without measurements, or as a label image."
            )
        data = path.read_bytes().lstrip()  # XML allows no blank line before its declaration
    except OSError as error:
        raise Error(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if _XML.match(data):
        return _xml(data)
    if _JSON.match(data):
        return _json(data)
    raise Malformed("it is neither JSON nor XML" if data else "it is empty")


def _compacted(item: dict) -> dict:
    """Shrink a JSON object during parsing, so that an export of many cells fits in memory."""
    item.pop("measurements", None)
    if item.get("type") == "Polygon" and isinstance(item.get("coordinates"), list):
        # A fault is reported later, when the object's number is known.
        with suppress(Malformed):
            item["coordinates"] = [points(ring) for ring in item["coordinates"]]
    return item


def _json(data: bytes) -> Any:
    try:
        return json.loads(data, object_hook=_compacted)
    except RecursionError:
        raise Malformed(TOO_DEEP) from None
    except UnicodeDecodeError:
        raise Malformed("its JSON is not Unicode, and must be saved as UTF-8") from None
    except ValueError as error:
        raise Malformed(f"its JSON is damaged or cut short ({error})") from None


def _xml_encoding(data: bytes) -> str:
    """The encoding by the byte order mark or zero bytes, or else by the XML declaration."""
    detected, declared = json.detect_encoding(data), _DECLARED_ENCODING.match(data)
    return declared[1].decode() if declared else detected


def _xml(data: bytes) -> Element:
    depth = 0
    try:
        # Python decodes the text, since the parser knows no multi-byte encodings such as GBK.
        text = io.TextIOWrapper(io.BytesIO(data), _xml_encoding(data))
        for event, element in ElementTree.iterparse(text, ("start", "end")):
            depth += 1 if event == "start" else -1
            if depth > MAX_DEPTH:
                raise Malformed(TOO_DEEP)
            element.tag = element.tag.rpartition("}")[2]  # a namespace changes no meaning here
    except EntitiesForbidden:
        raise Malformed("it declares XML entities, which could expand without bound") from None
    except UnicodeError:
        cause = "its XML is not in the encoding that it declares, and must be saved as UTF-8"
        raise Malformed(cause) from None
    except (ElementTree.ParseError, LookupError) as error:  # the latter for an unknown encoding
        raise Malformed(f"its XML is damaged or cut short ({error})") from None
    return element  # the root is the last to end
