"""The checkpoint file: one safetensors file, written atomically and checked when read.

docs/checkpoints.md describes the format. Every later release must read what this one writes.
"""

import contextlib
import os
import stat
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tinygrad_rl.errors import ArgumentError, CheckpointError
from tinygrad_rl.training.tagged_json import Arrays, decode, encode

FilePath: TypeAlias = str | os.PathLike[str]

FORMAT = "tinygrad_rl"
FORMAT_VERSION = 1


class Checkpoint(NamedTuple):
    """What a file held: the state, and the version of its kind's layout."""

    state: Any
    version: int


def write_checkpoint(path: FilePath, state: Any, *, kind: str, version: int = 1) -> None:
    """Save nested dicts, lists and tuples of arrays, numbers, text and None.

    ``kind`` says what the state describes, and ``version`` counts that kind's layouts. Whenever
    the process or the machine stops, the path holds the earlier file or the new one, whole.
    """
    import safetensors.numpy

    text, arrays = encode(state)
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "kind": kind,
        "kind_version": str(version),
        "state": text,
    }
    metadata["crc32"] = _checksum(metadata, arrays)

    try:
        with replacing(path) as draft:
            safetensors.numpy.save_file(arrays, draft, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"Could not write {path}, and left it as it was. {error}") from None


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Yield a draft to write, which then takes the place of a file: whole, or not at all."""
    target = _as_path(path).resolve()  # a link stays a link, and its target is replaced
    if target.exists() and not target.is_file():
        raise ArgumentError(f"Cannot save to {path}, which is a folder or a device. Name a file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".tmp{os.urandom(8).hex()}")
    try:
        draft.touch()  # to learn the user's usual permissions: safetensors makes private files
        mode = (target if target.exists() else draft).stat().st_mode
        draft.unlink()
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())  # or a power cut could leave the new name with no data
        draft.chmod(stat.S_IMODE(mode))
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read_checkpoint(path: FilePath, *, kind: str, version: int = 1) -> Checkpoint:
    """Read a checkpoint of one kind, in any layout up to ``version``. Its arrays are the caller's.

    A damaged, foreign or newer file, or one of another kind, raises ``CheckpointError``.
    """
    import safetensors

    with (source := _as_path(path)).open("rb") as raw:
        if raw.read(9)[8:] not in (b"", b"{"):  # the header's length, then JSON
            raise CheckpointError(f"{path} is not a {FORMAT} checkpoint, nor any safetensors file.")
    try:
        with safetensors.safe_open(source, "np", backend="pread") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
        if _checksum(metadata, arrays) != metadata["crc32"]:
            raise CheckpointError(f"{path} is damaged: its contents do not match its checksum.")
        found = Checkpoint(decode(metadata["state"], arrays), int(metadata["kind_version"]))
    except CheckpointError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}).") from None

    if metadata["kind"] != kind:
        raise CheckpointError(
            f"{path} is a checkpoint of kind {metadata['kind']!r}, and {kind!r} was expected. Open "
            "it with the load function that belongs to what saved it."
        )
    _check_version(path, f"{kind} layout", found.version, version)
    return found


def _as_path(path: FilePath) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise ArgumentError(f"Expected the path of a file, and got a {type(path).__name__}.")
    return Path(path).expanduser()


def _check_format(path: FilePath, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise CheckpointError(
            f"{path} is a safetensors file that {FORMAT} did not write. Read its arrays with "
            "safetensors.numpy.load_file, and pass them to load_state_dict. If they are "
            "PyTorch's, first transpose the weight of each Linear, square ones too."
        )
    _check_version(path, "format", int(metadata["format_version"]), FORMAT_VERSION)


def _check_version(path: FilePath, subject: str, found: int, newest: int) -> None:
    if found > newest:
        raise CheckpointError(
            f"{path} comes from a newer release: it has {subject} version {found}, and this "
            f"release reads up to version {newest}. Upgrade {FORMAT}."
        )


def _checksum(metadata: Mapping[str, str], arrays: Arrays) -> str:
    """Return the CRC-32 of all that gives the file its meaning, in eight hex digits."""
    fields = [metadata[key] for key in ("format_version", "kind", "kind_version", "state")]
    crc = zlib.crc32("".join(f"{field}\n" for field in fields).encode())
    for name, array in sorted(arrays.items()):
        shape = ",".join(map(str, array.shape))
        crc = zlib.crc32(f"{name}\n{array.dtype.kind}{array.itemsize}\n{shape}\n".encode(), crc)
        crc = zlib.crc32(array.reshape(-1).data, crc)
    return f"{crc:08x}"
