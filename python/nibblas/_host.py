"""What the machine can hold."""

import os
from pathlib import Path


def host_memory() -> int:
    """All that the process may have. What is free just now would make the same run differ."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in "memory.max", "memory/memory.limit_in_bytes":  # a container's
        if (file := Path("/sys/fs/cgroup", name)).exists() and file.read_text().strip().isdigit():
            limits.append(int(file.read_text()))
    return min(limits)
