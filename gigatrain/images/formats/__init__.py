"""One module per format, tried in order and imported only then.

Each has `read(path) -> Pyramid | None`, and gives None for content that is not its own.
"""

FORMATS = ("tiff", "openslide")
