"""A checkpoint's token, which names a commit and holds what a buffer needs to resume from it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stitcher_storage import Commit, Folder, Mark
from stitcher_storage.commit import checksum


def make_token(
    mark: Mark, oldest_step: int, progress: Mapping[str, Any], readers: Mapping[str, Any]
) -> dict[str, Any]:
    """The token of a commit, given `record.progress` at that moment."""
    token = {**mark._asdict(), "oldest_step": oldest_step, "state": progress, "readers": readers}
    return token | {"crc32": checksum(token)}


def roll_back(commit: Commit | None, token: Mapping[str, Any], folder: Folder) -> Commit:
    """Returns the commit that a token names, without the rows that have been deleted since."""
    fields = {name: value for name, value in token.items() if name != "crc32"}
    try:
        intact = token.get("crc32") == checksum(fields)
    except TypeError:
        intact = False
    if not intact:
        raise ValueError(
            "resume must be True, False or a token from checkpoint(), unchanged. Save the token "
            "with json.dump, and load it with json.load."
        )
    mark = Mark(*(token[name] for name in Mark._fields))
    if commit is None or not commit.descends_from(mark):
        raise ValueError(
            f"The checkpoint is not in the history of {folder.path}. It is from another store, "
            "or this one was rolled back to an earlier checkpoint. Nothing was changed. Use "
            "resume=True to continue the store as it is."
        )
    attributes = {**commit.attributes, "state": token["state"]}
    return replace(commit.rolled_back(mark), attributes=attributes)
