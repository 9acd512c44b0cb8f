"""Keeps a replay buffer on disk as it fills, so that a save has little left to write.

`replay/steps-A-B.npz` holds columns A to B, and is never changed. Column B is not final there: the
next file starts with it again. `replay/index-B.npz` holds the priorities at the checkpoint whose
buffer ends at B. The files of that buffer and of the present one are kept.
"""

import io
import json
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from tfa_ext import console, errors
from tfa_ext.replay.buffer import CAPACITY, ReplayBuffer
from tfa_ext.run_folder import atomic
from tfa_ext.run_folder.checkpoints import DAMAGE
from tfa_ext.supervision import phases

FOLDER = "replay"
FILE_BYTES = 2**24
_STEPS = re.compile(r"steps-(\d+)-(\d+)\.npz")
_INDEX = re.compile(r"index-(\d+)\.npz")
_COPIES = 2.5  # the checkpoint's buffer and the present one, each with a file that it outgrew
_INDEX_BYTES = 2 * 12  # for a step, in the old index and the new


def check_disk(buffer: ReplayBuffer, root: Path, total_steps: int, replaces: bool = True) -> None:
    """Refuses a capacity whose files could fill the disk before the run has taken its steps.

    `replaces` says whether they take the place of the files that are there.
    """
    place = next(path for path in (root, *root.parents) if path.exists())
    room = shutil.disk_usage(place).free
    if replaces:
        room += sum(path.stat().st_size for path in root.glob(f"{FOLDER}/*"))
    step_bytes = buffer.ring.step_bytes + _INDEX_BYTES
    needed = step_bytes * min(_COPIES * buffer.capacity, 1.5 * total_steps)
    if needed > room:
        fitting = console.rounded_down(0.9 * room / (_COPIES * step_bytes))
        raise errors.ConfigError(
            f"The replay buffer's files can take {console.format_bytes(int(needed))}, and the disk "
            f"of {root} has {console.format_bytes(room)} free. Free some space, or add "
            f"--gin_param={CAPACITY}={fitting}, which fits.",
            CAPACITY,
        )


class ReplayFiles:
    """Only the chief writes. Each method takes the run's folder, which may have moved."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer = buffer
        self._written = self._saved = 0  # the heads of the newest file and of the last checkpoint

    def restore(
        self,
        root: Path | None,
        num_envs: int,
        share: Callable[[bytes], bytes],
        has_bonus: bool = False,
    ) -> None:
        """Allocates the buffer, and fills it as it was at the checkpoint that was restored.

        Without a `root` the chief starts empty. Workers have none: `share` gives them its bytes.
        """
        buffer = self._buffer
        buffer.allocate(num_envs)
        head = json.loads(
            share(json.dumps(_head_on_disk(root, buffer.head) if root else 0).encode())
        )
        paths = list(root.glob(_index_name(head))) if root else []
        index = _parse(share(next(_whole(paths), b"")))
        columns = min(buffer.ring.length, len(index["bonus"]) if index else head + 1)
        oldest = head + 1 - columns

        spans = _spans(root) if root else {}
        files = _whole([path for (_, stop), path in spans.items() if oldest <= stop <= head])
        read = []
        while content := _parse(share(next(files, b""))):
            read.append(self._take(content))
            phases.poll()
        if read:
            starts = [span.start for span in read[1:]] + [head]
            gaps = [range(span.stop, start) for span, start in zip(read, starts, strict=True)]
            earliest = max(oldest, read[0].start)
            buffer.reopen(earliest, head, [gap for gap in gaps if gap], index, has_bonus)
        else:
            buffer.reopen(0, 0, [], {}, False)
        self._written = self._saved = buffer.head
        if root:
            self._report(root, (head - oldest) * num_envs, bool(index), has_bonus)

    def begin(self, root: Path) -> None:
        """Drops what was written after the checkpoint. A new folder gets the whole buffer anew."""
        with atomic.writing(root / FOLDER):
            if not (root / FOLDER).exists():
                (root / FOLDER).mkdir()
                self._written = self._buffer.oldest
            later = [path for (_, stop), path in _spans(root).items() if stop > self._written]
            later += [path for head, path in _indices(root).items() if head > self._written]
            for path in (*later, *root.glob(f"{FOLDER}/.*.partial")):
                path.unlink()

    @property
    def is_behind(self) -> bool:
        return self._buffer.head - self._written >= self._columns_per_file

    def catch_up(self, root: Path) -> None:
        buffer = self._buffer
        if not (root / FOLDER).exists():
            self.begin(root)
        while self._written < buffer.head:
            start = self._written
            stop = min(start + 2 * self._columns_per_file, buffer.head)
            arrays = buffer.ring.read(start, stop + 1) | {"start": np.array(start)}
            _write(root / FOLDER / f"steps-{start:012d}-{stop:012d}.npz", arrays)
            self._written = stop
            phases.poll()
        self._prune(root)

    def save(self, root: Path, write_checkpoint: Callable[[], None]) -> None:
        """Writes what the checkpoint will need before it, and drops the last one's after it."""
        self.catch_up(root)
        index = root / _index_name(self._buffer.head)
        _write(index, self._buffer.index())
        write_checkpoint()
        self._saved = self._buffer.head
        self._prune(root, [path for path in _indices(root).values() if path != index])

    def _take(self, columns: dict[str, np.ndarray]) -> range:
        """Puts a file into the buffer. Returns the columns that are final in it."""
        start, (count, theirs) = int(columns.pop("start")), columns["step_type_0"].shape
        if theirs != (ours := self._buffer.ring.num_envs):
            wanted = f"{theirs}, as in its replay buffer, or delete the folder {FOLDER}"
            raise errors.refuse("train_eval.num_parallel_environments", ours, wanted)
        self._buffer.ring.write(start, columns)
        return range(start, start + count - 1)

    def _report(self, root: Path, wanted: int, has_index: bool, has_bonus: bool) -> None:
        if (held := self._buffer.num_steps) < wanted:
            console.warn(
                f"Notice: {root / FOLDER} lacks some of the buffer's steps. The run goes on with "
                f"{held:,} of {wanted:,}."
            )
        if held and not has_index:
            console.warn(
                f"Notice: {root / FOLDER} lacks the buffer's priorities, so its steps count as new."
                + " Each is drawn again once its bonus has been scored anew." * has_bonus
            )

    @property
    def _columns_per_file(self) -> int:
        ring = self._buffer.ring
        return max(1, min(FILE_BYTES // (ring.step_bytes * ring.num_envs), ring.length // 8))

    def _prune(self, root: Path, others: list[Path] | None = None) -> None:
        saved_oldest = self._saved + 1 - self._buffer.ring.length
        unused = [
            path
            for (_, stop), path in _spans(root).items()
            if stop < self._buffer.oldest and not saved_oldest <= stop <= self._saved
        ]
        with atomic.writing(root / FOLDER):
            for path in (*unused, *(others or ())):
                path.unlink()


def _head_on_disk(root: Path, wanted: int) -> int:
    """Where the buffer to restore ends.

    Only the newest checkpoint's buffer is kept. If that checkpoint is damaged, an earlier one goes
    on with the later buffer, whose steps are as good as its own.
    """
    indices = _indices(root)
    if not wanted or wanted in indices:
        return wanted
    return max([wanted, *(indices or [stop for _, stop in _spans(root)])])


def _indices(root: Path) -> dict[int, Path]:
    matches = ((_INDEX.fullmatch(path.name), path) for path in root.glob(f"{FOLDER}/*"))
    return {int(match[1]): path for match, path in matches if match}


def _index_name(head: int) -> str:
    return f"{FOLDER}/index-{head:012d}.npz"


def _spans(root: Path) -> dict[tuple[int, int], Path]:
    matches = ((_STEPS.fullmatch(path.name), path) for path in sorted(root.glob(f"{FOLDER}/*")))
    return {(int(match[1]), int(match[2])): path for match, path in matches if match}


def _write(path: Path, arrays: dict[str, np.ndarray]) -> None:
    with atomic.atomic_file(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def _parse(data: bytes) -> dict[str, np.ndarray]:
    return dict(np.lib.npyio.NpzFile(io.BytesIO(data))) if data else {}


def _whole(paths: list[Path]) -> Iterator[bytes]:
    """The content of each file that passes its checksums."""
    for path in paths:
        try:
            data = path.read_bytes()
            dict(np.lib.npyio.NpzFile(io.BytesIO(data)))
        except DAMAGE as error:
            console.warn(f"Warning: {path} is damaged ({error}) and is passed over.")
        except OSError as error:
            raise errors.ConfigError(f"Cannot read {path}: {error.strerror}.") from error
        else:
            yield data
