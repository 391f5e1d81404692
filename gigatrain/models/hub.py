"""Finding pretrained weight files on the Hugging Face hub, in its cache, or in a local folder."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import pydantic

from gigatrain.errors import Error
from gigatrain.text import read_text

# timm and transformers prefer them in this order. A large model has shards and an index instead.
_WEIGHTS = "model.safetensors", "pytorch_model.bin"


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def download_advice(repository: str) -> str:
    name = repository.partition("@")[0]
    return (
        f"If it is gated, ask for access at https://huggingface.co/{name}, and then run "
        "`hf auth login` or set HF_TOKEN. Without a network, run "
        f"`hf download {name} --local-dir FOLDER` elsewhere, and set model.pretrained to that "
        "folder."
    )


def download(repository: str, weights: bool) -> Path:
    """Download a model's config files, and optionally its weights. Returns the cache folder."""
    import huggingface_hub

    name, _, revision = repository.partition("@")
    patterns = ["config.json", "preprocessor_config.json"]
    try:
        for file in _WEIGHTS:
            wanted = [*patterns, file.replace(".", "*.") + "*"] if weights else patterns
            folder = Path(
                huggingface_hub.snapshot_download(
                    name, revision=revision or None, allow_patterns=wanted
                )
            )
            if not weights or weight_files(folder):
                return folder
        cause = f"no {' or '.join(_WEIGHTS)} was found"
    except Exception as error:  # the hub, its HTTP client and the disk raise different types
        cause = first_line(error)
    raise Error(
        f"Cannot download {repository}: {cause}. Check model.name. {download_advice(repository)}"
    )


def cached(repository: str) -> Path | None:
    """The cache folder with a repository's weights, or None if no file has a standard name."""
    import huggingface_hub

    name, _, revision = repository.partition("@")
    for file in _WEIGHTS:
        path = huggingface_hub.try_to_load_from_cache(name, file, revision=revision or None)
        if isinstance(path, str):
            return Path(path).parent
    return None


def read_settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise Error(f"{path} is damaged: {error}. Download it again.") from None


def weight_files(folder: Path) -> list[Path]:
    """The weight files that timm or transformers would load from a folder. There may be none."""
    for name in _WEIGHTS:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            shards = set(read_settings(index).get("weight_map", {}).values())
            return [index, *(folder / shard for shard in sorted(shards))]
    return []


def require_weights(folder: Path) -> list[Path]:
    if not (files := weight_files(folder)):
        raise Error(
            f"{folder} has no {' or '.join(_WEIGHTS)}. Copy the whole model there, or set "
            "model.pretrained to its weights file."
        )
    return files


def _checksums(source: Path) -> dict[str, str]:
    checksums = {}
    for path in weight_files(source) if source.is_dir() else [source]:
        with suppress(FileNotFoundError), path.open("rb") as file:
            checksums[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return checksums


class WeightFiles(pydantic.BaseModel):
    """The checksums of pretrained weight files, and the places to look for them."""

    sha256: dict[str, str]  # by file name
    is_file: bool = False  # whether model.pretrained names a single file, not a folder
    repository: str | None = None
    revision: str | None = None
    folders: list[str] = []  # absolute, or relative to the run

    @classmethod
    def of(cls, source: Path, repository: str | None) -> Self:
        """The record for `source`: a file, a folder, or `repository`'s folder in the hub cache."""
        files = cls(sha256=_checksums(source), is_file=source.is_file())
        if repository:
            files.repository, files.revision = repository.partition("@")[0], source.name
        else:
            files.folders = [str(source.parent if files.is_file else source)]
        return files

    def relative_to(self, run: Path) -> Self:
        """A copy with relative paths added, since a run may move with or without the weights."""
        relative = [os.path.relpath(folder, run) for folder in self.folders]
        return self.model_copy(update={"folders": relative + self.folders})

    def locate(self, run: Path, own_copy: Path) -> Path:
        """The file or folder whose checksums match. A download is the last resort."""
        notes: list[str] = []
        for folder in self._candidates([own_copy, *(run / f for f in self.folders)], notes):
            source = folder / next(iter(self.sha256)) if self.is_file else folder
            checksums = _checksums(source)
            if checksums == self.sha256:
                return source
            if checksums:
                notes.append(f"The weights in {folder} differ from those that it was trained with.")
        files = ", ".join(f"{name} (SHA-256 {sum_[:12]}…)" for name, sum_ in self.sha256.items())
        if self.repository:
            origin = f"{self.repository} at revision {self.revision}"
            access = f" For a download, get access at https://huggingface.co/{self.repository}"
            access += " and run `hf auth login`."
        else:
            origin, access = ", ".join(self.folders[-1:]), ""
        raise Error(
            f"{run} stores only what was trained, and needs the pretrained weights from {origin}. "
            f"{' '.join(notes) or 'They are missing.'} Copy {files} into {own_copy}.{access}"
        )

    def _candidates(self, folders: Sequence[Path], notes: list[str]) -> Iterator[Path]:
        yield from dict.fromkeys(folder.resolve() for folder in folders)
        if self.repository:
            import huggingface_hub

            try:
                # A file of a given commit is taken from the cache without asking the hub.
                paths = [
                    huggingface_hub.hf_hub_download(self.repository, name, revision=self.revision)
                    for name in self.sha256
                ]
            except Exception as error:  # as in `download`
                notes.append(f"They are not cached, and the download failed: {first_line(error)}.")
            else:
                yield from (Path(path).parent for path in paths[:1])
