"""The tags that tell a repository's GGUF files apart, such as Q4_K_M."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from chairlift.checkpoint.gguf import split_set
from chairlift.checkpoint.names import plain_name

_TAG = re.compile(r"(?<![a-z\d])(UD-)?([IT]?Q\d\w*|B?FP?(16|32)|(MX|NV)FP4\w*)(?![a-z\d])", re.I)
_UNSUPPORTED = re.compile(r"IQ[12]|TQ|Q1|Q2_0|Q4_0_\d|NVFP4", re.I)
_NOT_A_MODEL = re.compile(
    r"mmproj|(^|[._-])imatrix\.gguf$|^imatrix|^(mtp|dflash|eagle3|dspark)-", re.I
)
_PROJECTOR = re.compile("mmproj", re.I)
_FAITHFUL = ("BF16", "F16", "F32")  # the towers that lose nothing, the smallest first

COMMON = ("BF16", "F16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS", "Q3_K_M", "Q2_K")


def models_among(files: Iterable[str]) -> list[str]:
    """The first file of each model. Vision towers, importance matrices and drafts are left out."""
    firsts = {split_set(name)[0] for name in files if name.endswith(".gguf")}
    return sorted(name for name in firsts if not _NOT_A_MODEL.search(PurePosixPath(name).name))


def tag_of(file: str) -> str:
    tags = [match[0].upper() for match in _TAG.finditer(file)]
    return tags[-1] if tags else file


def projector_for(model: str, files: Iterable[str]) -> str | None:
    """The mmproj file that is named after the model.

    One with a general name, such as mmproj-F16.gguf, counts only if there is no other model.
    """
    files = [file for file in files if file.endswith(".gguf")]
    found = [file for file in files if _PROJECTOR.search(PurePosixPath(file).name)]
    alone = {_stem(each) for each in models_among(files)} <= {_stem(model)}
    named = [file for file in found if _stem(file) == _stem(model)]
    fitting = named or [file for file in found if alone and _stem(file) in ("", "model")]
    order = {tag: rank for rank, tag in enumerate(_FAITHFUL)}
    return min(fitting, key=lambda f: (order.get(tag_of(f), len(order)), f), default=None)


def _stem(file: str) -> str:
    """What the files of one model have in common."""
    name = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", PurePosixPath(file).name)
    return re.sub(r"[\W_]", "", _TAG.sub("", _PROJECTOR.sub("", name))).lower()


def usual_spelling(name: str) -> str:
    """One spelling for all the names of a download: with its tag, or with its file's name."""
    repository, colon, tag = plain_name(name).partition(":")
    return f"{repository}{colon}{tag_of(tag).removeprefix('UD-')}".lower()


def tagged(files: Iterable[str], tag: str) -> list[str]:
    """The models with exactly this tag, or this file name."""
    return [f for f in models_among(files) if tag.upper() in (tag_of(f).upper(), f.upper())]


def mentioning(files: Iterable[str], tag: str) -> list[str]:
    """The models with this tag as a whole word: F16 is not in BF16, nor Q4_K in Q4_K_M."""
    word = re.compile(rf"(?<![a-z\d]){re.escape(tag)}(?!\w)", re.I)
    return [file for file in models_among(files) if word.search(file)]


def supported_tags(files: Iterable[str]) -> list[str]:
    """Going by the files' names, so a mix such as UD-Q2_K_XL may hold an unsupported type."""
    return sorted({tag for f in models_among(files) if not _UNSUPPORTED.search(tag := tag_of(f))})
