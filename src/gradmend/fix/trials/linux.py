"""The system calls that confinement needs and Python 3.11 lacks."""

import ctypes
import os
import re
from pathlib import Path

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
_SET_DUMPABLE, _SET_CHILD_SUBREAPER = 4, 36
# statvfs reports nosuid, nodev and noexec under the bits that mount takes.
_LOCKED_FLAGS = 0x2 | 0x4 | 0x8


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")


def mount(source: str | Path, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    _call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode())


def bind(source: Path, target: Path, *, recursive: bool = False) -> None:
    mount(source, target, flags=_BIND | _RECURSIVE * recursive)


def make_read_only(target: Path) -> None:
    """In a user namespace, a remount has to repeat the restrictions that the mount came with."""
    mount("", target, flags=_REMOUNT | _BIND | _READ_ONLY | os.statvfs(target).f_flag & _LOCKED_FLAGS)


def unshare_mounts() -> None:
    """Gives this process a mount table of its own, whose changes reach no other."""
    _call("unshare", _NEW_MOUNTS)
    mount("", Path("/"), flags=_RECURSIVE | _PRIVATE)


def unshare_user() -> None:
    """Lets an unprivileged process mount, as the same user. It must have only one thread."""
    user, group = os.geteuid(), os.getegid()
    _call("unshare", _NEW_USERS)
    _call("prctl", _SET_DUMPABLE, ctypes.c_ulong(1))  # or the files below belong to root
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent has ended."""
    _call("prctl", _SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def mount_points() -> dict[Path, str]:
    """The type of the topmost file system at each mount point."""
    found = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), fields[4])
        found[Path(os.fsdecode(point))] = os.fsdecode(fields[fields.index(b"-", 6) + 1])
    return found


def _status(process: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat from the third on; none if the process is gone."""
    try:
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def children() -> list[int]:
    parent = [b"%d" % os.getpid()]
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and _status(name)[1:2] == parent]


def is_asleep(process: int) -> bool:
    return _status(process)[:1] == [b"S"]


def cpu_ticks(process: int) -> int:
    return sum(map(int, _status(process)[11:13]))
