"""Reads a container's CPU quota and memory headroom from Linux control groups, v1 and v2."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_V1_UNLIMITED_BYTES = 2**60  # v1 writes "no limit" as a number near 2**63


class Cgroups:
    """The groups that hold this process, and their ancestors, whose limits bind it as well.

    `root` is the file system's root; a test passes a folder that imitates it. Where there are no
    control groups, there are no limits.
    """

    def __init__(self, root: Path = Path("/")) -> None:
        self._cpu_folders = list(_folders(root, "cpu"))
        self._memory_folders = list(_folders(root, "memory"))

    def cpu_quota(self) -> float | None:
        """Returns the tightest quota, in cores."""
        quotas = map(_cpu_quota, self._cpu_folders)
        return min((quota for quota in quotas if quota is not None), default=None)

    def memory_headroom(self) -> int | None:
        """Returns the bytes left under the tightest limit. File cache counts as free."""
        rooms = map(_memory_headroom, self._memory_folders)
        return min((room for room in rooms if room is not None), default=None)


def _folders(root: Path, controller: str) -> Iterator[Path]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = PurePosixPath(path)
        for mounted_group, mount_point in _mounts(root, controller if controllers else None):
            # A container may see only its own group, under a name that does not match the mount.
            inside = group.relative_to(
                mounted_group if group.is_relative_to(mounted_group) else "/"
            )
            for ancestor in (inside, *inside.parents):
                yield root / mount_point.lstrip("/") / ancestor


def _mounts(root: Path, v1_controller: str | None) -> Iterator[tuple[str, str]]:
    """Yields (group at the top of the mount, mount point) for a v1 controller, or else for v2."""
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, source = (part.split() for part in line.partition(" - "))
        if v1_controller is None:
            matches = source[:1] == ["cgroup2"]
        else:
            matches = source[:1] == ["cgroup"] and v1_controller in source[-1].split(",")
        if matches:
            yield _unescape(mount[3]), _unescape(mount[4])


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _cpu_quota(folder: Path) -> float | None:
    words = _read(folder / "cpu.max").split() or [
        _read(folder / "cpu.cfs_quota_us"),
        _read(folder / "cpu.cfs_period_us"),
    ]
    if len(words) == 2 and all(word.isdigit() for word in words):  # no quota is "max" or "-1"
        return int(words[0]) / int(words[1])
    return None


def _memory_headroom(folder: Path) -> int | None:
    # Past memory.high the kernel throttles a group to a crawl, which is as bad as a hard limit.
    texts = (
        _read(folder / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
    )
    limit = min((int(text) for text in texts if text.isdigit()), default=_V1_UNLIMITED_BYTES)
    if limit >= _V1_UNLIMITED_BYTES:
        return None
    used = int(_read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes") or 0)
    stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
    cache = sum(
        int(stats.get(f"total_{name}", stats.get(name, 0)))
        for name in ("inactive_file", "active_file")
    )
    return max(0, limit - max(0, used - cache))


def _read(path: Path) -> str:
    """Returns a file's text. Which files exist depends on the system, so a missing one is empty."""
    try:
        return path.read_text(encoding="utf-8", errors="surrogateescape").strip()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return ""
