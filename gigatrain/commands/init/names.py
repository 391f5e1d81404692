"""What the names of files, folders and columns say: splits, masks, images and patients."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from gigatrain.data.guessing import BARCODE
from gigatrain.data.rows import split_of
from gigatrain.text import bare_name

MOST_CLASSES = 20
LABEL_WORDS = re.compile("label|class|grade|diagnos|patholog|cancer|stage|target", re.IGNORECASE)
MASK_WORD = re.compile(
    r"\w*(masks?|labels?|labelmaps?|annot\w*|truths?)"
    "|anno|segs?|segmaps?|segment(ations?|ed)|gts?|ground|manual"
)
IMAGE_WORD = re.compile(r"\w*images?|imgs?|imaging|originals?|volumes?|scans?")

_WORD = re.compile(r"\d+|[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")
_DECATHLON = {"Tr": "train", "Va": "val", "Ts": "test"}  # as in imagesTr
_PATIENT_FOLDER = re.compile(rf"{BARCODE}.*|(?i:(p|pat|patient|sub|subj|subject|case|id)[-_ ]?\d+)")
_LISTED = 8  # names in a message


def words(name: str) -> list[str]:
    """The words and numbers of a name, in lower case: `TrainingData_2` gives training, data, 2."""
    return [word.casefold() for word in _WORD.findall(name)]


def says_mask(name: str) -> bool:
    return any(map(MASK_WORD.fullmatch, words(name)))


def split_in(name: str) -> str:
    """The one split that a name mentions, as `test` for `b. Testing Set`, or else nothing."""
    if match := re.fullmatch("(?:images|labels|masks)(Tr|Va|Ts)", name):
        return _DECATHLON[match[1]]
    splits = set(map(split_of, words(name))) - {""}
    return split_of(name) or (splits.pop() if len(splits) == 1 else "")


def split_in_path(parts: Sequence[str]) -> str:
    """The split of the innermost part that mentions one."""
    return next(filter(None, map(split_in, reversed(parts))), "")


def splits_of_files(paths: Sequence[Path]) -> list[str]:
    """Each file's split by its folders, or else by names such as `train_1` and `testA_1`."""
    in_folders = [split_in_path(path.parts[:-1]) for path in paths]
    in_names = [split_in(bare_name(path)) for path in paths]
    return in_folders if any(in_folders) or len(set(in_names) - {""}) < 2 else in_names


def are_patients(folders: Sequence[str]) -> bool:
    """True for names like `P1`, `case_07`, `00123` or `LIDC-0001`; not `grade1` or `01_TUMOR`."""
    names = set(folders)
    if all(map(_PATIENT_FOLDER.fullmatch, names)):
        return True
    numbered = len({re.sub(r"\d+", "0", name) for name in names}) == 1 < len(names)
    long = all(re.search(r"\d{3}", name) for name in names)
    return numbered and (long or len(names) > MOST_CLASSES) and not LABEL_WORDS.search(folders[0])


def are_classes(cells: Sequence[str]) -> bool:
    """Whether the cells have few values, most of which repeat."""
    return 1 < len(set(cells)) <= MOST_CLASSES and not are_mostly_single(cells)


def are_mostly_single(cells: Sequence[str]) -> bool:
    """Whether there are over two values, and most of them occur only once."""
    counts = Counter(cells)
    return len(counts) > 2 and 2 * sum(count == 1 for count in counts.values()) > len(counts)


def may_name_files(column: str, cells: Sequence[str]) -> bool:
    """Whether most cells differ. Plain numbers also need a heading such as `id`, as ages do not."""
    if 2 * len(set(cells)) <= len(cells) or not cells:
        return False
    heading = re.search(r"(?i)id\b|im(a?g)|file|name|path|slide|case|patient|\bno\b|number", column)
    return bool(heading) or not all(cell.isdecimal() for cell in cells)


def listed(names: Iterable[object]) -> str:
    """The first few names on one line."""
    shown = [" ".join(str(name).split()) for name in names]
    more = f" and {len(shown) - _LISTED} more" if shown[_LISTED:] else ""
    return ", ".join(shown[:_LISTED]) + more
