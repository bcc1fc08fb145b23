"""The manifest of a checkpoint: its format version, its step, and a checksum for each file."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import msgspec
import xxhash

from ft_worker.checkpoint import disk, parallel_read
from ft_worker.errors import CheckpointError, DamagedCheckpoint
from ft_worker.protocol.messages import Rollback

FORMAT_VERSION = 4
MANIFEST = "manifest.json"
_READ_BYTES, _PARALLEL_READ_BYTES = 1 << 18, 9 << 20
FROZEN_FILE = re.compile(r"frozen-(\d{5,})-[0-9a-f]{16}\.distcp")  # with the rank that has written it
_MISSING = FileNotFoundError, NotADirectoryError, IsADirectoryError


@dataclass(frozen=True)
class FileRecord:
    size: int
    xxh3_128: str


@dataclass(frozen=True)
class Manifest:
    step: int
    world_size: int
    created: float
    files: dict[str, FileRecord]
    format_version: int = FORMAT_VERSION
    metric: float | None = None
    is_permanent: bool = False
    is_named: bool = False  # the script has been given its path
    lineage: str = ""  # of the training that wrote it
    folder: list[str] = field(default_factory=list)  # the ids of the folder that it was written in
    rollbacks: list[Rollback] = field(default_factory=list)  # that the state has seen

    def write(self, checkpoint: Path) -> None:
        content = asdict(self)
        with open(checkpoint / MANIFEST, "w") as file:
            file.write(json.dumps({**content, "checksum": _checksum(content)}, indent=1))
            file.flush()
            os.fsync(file.fileno())

    @classmethod
    def read(cls, checkpoint: Path) -> "Manifest":
        """Raise DamagedCheckpoint, or DiskError, which says nothing against the checkpoint."""
        try:
            return cls.parse(disk.retry(checkpoint / MANIFEST, (checkpoint / MANIFEST).read_bytes), checkpoint)
        except _MISSING as error:
            raise DamagedCheckpoint(f"{MANIFEST} cannot be read: {error.strerror}") from error

    @classmethod
    def parse(cls, data: bytes, checkpoint: Path) -> "Manifest":
        try:
            content = json.loads(data)
            # Every format version keeps this checksum, so that a flipped bit cannot pass for a newer version.
            if content.pop("checksum") != _checksum(content):
                raise DamagedCheckpoint(f"{MANIFEST} does not match its checksum")
            if content["format_version"] > FORMAT_VERSION:
                raise CheckpointError(
                    f"{checkpoint} has format_version {content['format_version']}, and this release of "
                    f"ft-supervisor reads up to {FORMAT_VERSION}. Upgrade it to resume"
                )
            return msgspec.convert(content, cls)
        except (msgspec.ValidationError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedCheckpoint(f"{MANIFEST} is not a manifest") from error

    def verify(self, checkpoint: Path, share: int = 0, shares: int = 1) -> None:
        """Raise DamagedCheckpoint unless the files are as written. Ranks split the work by taking a share each.

        A rank's share is the files that it goes on to load, which are then in its own node's page cache.
        """
        for name in sorted(each for each in self.files if _writer_of(each) % shares == share):
            try:
                found, expected = record_of(checkpoint / name, _PARALLEL_READ_BYTES), self.files[name]
            except _MISSING as error:
                raise DamagedCheckpoint(f"{name} cannot be read: {error.strerror}") from error
            if found.size != expected.size:
                raise DamagedCheckpoint(f"{name} has {found.size} bytes instead of {expected.size}")
            if found != expected:
                raise DamagedCheckpoint(f"{name} does not match its checksum")


def record_of(path: Path, bytes_at_once: int = _READ_BYTES, on_progress: Callable[[int], object] = bool) -> FileRecord:
    return disk.retry(path, lambda: _read_record(path, bytes_at_once, on_progress))


def _read_record(path: Path, bytes_at_once: int, on_progress: Callable[[int], object]) -> FileRecord:
    digest, size = xxhash.xxh3_128(), 0
    with open(path, "rb", buffering=0) as file:
        memory = memoryview(bytearray(min(os.fstat(file.fileno()).st_size + 1, bytes_at_once)))
        while count := parallel_read.read_at(file.fileno(), memory, size):
            digest.update(memory[:count])
            size += count
            on_progress(count)
    return FileRecord(size, digest.hexdigest())


def data_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def frozen_file(rank: int, digest: str) -> str:
    return f"frozen-{rank:05d}-{digest}.distcp"


def rank_file(rank: int) -> str:
    return f"rank-{rank:05d}.pt"


def _writer_of(name: str) -> int:
    """The first number in a file's name is its rank's."""
    return int(number[0]) if (number := re.search(r"\d+", name)) else 0


def _checksum(content: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())
