"""Stands for the hub, whose repositories are the folders in $HUB."""

import os
import shutil
from fnmatch import fnmatch
from pathlib import Path


def snapshot_download(repository, allow_patterns, ignore_patterns):
    snapshot = Path(os.environ["HUB"], "snapshot")
    snapshot.mkdir(exist_ok=True)
    for file in Path(os.environ["HUB"], repository).iterdir():
        is_ignored = any(fnmatch(file.name, pattern) for pattern in ignore_patterns or ())
        if fnmatch(file.name, allow_patterns or "*") and not is_ignored:
            shutil.copy(file, snapshot)
    return str(snapshot)
