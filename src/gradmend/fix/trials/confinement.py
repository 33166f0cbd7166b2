"""Has Linux keep a trial's writes from the user's files.

The trial's root folder is a *view*: each file system is overlaid, so that reads reach the real files and writes land
in a *layer* of the scratch folder. What cannot be overlaid is bound read-only. Only /dev, /proc, /sys and the scratch
folder are bound as they are. The mounts are private and end with their processes, so a kill leaves nothing to undo.
"""

import hashlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Collection
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path

from gradmend.fix.trials import linux

_ROOT = Path("/")
_KERNEL_FOLDERS = (Path("/dev"), Path("/proc"), Path("/sys"))
_SMALL_BYTES = 1 << 16
_MOST_COPIED_BYTES, _MOST_COPIED_FILES = 2 << 30, 20_000


class CannotConfineError(Exception):
    """The platform offers no way to keep a script's writes from the real files."""


class Confinement:
    """Moves this process, which must have only one thread, into a view in which it can import packages."""

    def __init__(self, scratch: Path, script: Path, copied: Collection[Path]) -> None:
        """Each view gets its own copy of `copied`, which an earlier trial could not change through an overlay."""
        if sys.platform != "linux":
            raise CannotConfineError("that needs Linux")
        self._scratch, self._layers, self._copied = scratch, scratch / "layers", copied
        self._imports = self._layers / "imports"
        try:
            likely = (script.resolve().parent, Path.cwd(), Path.home(), Path(tempfile.gettempdir()))
            self._likely = [folder.resolve() for folder in likely]
            self._mounts = linux.mount_points()
            self._is_privileged = _unshare()
            self._real_root = os.open(_ROOT, os.O_PATH)
            self._choose_storage()
            self._caches = self._share_caches()
            self._enter(self._imports)
        except OSError as error:
            raise CannotConfineError(f"this system allows no private overlay mount ({error.strerror})") from error

    def enter_trial(self) -> None:
        """Moves a process that was just forked into a fresh view. Any other thread would be left in the real root."""
        here = os.getcwd()
        os.fchdir(self._real_root)
        os.chroot(".")
        os.close(self._real_root)
        os.chdir(here)
        # Nothing is mounted below these in this namespace, so removing them cannot reach a real file.
        for used in self._layers.glob("trial-*"):
            remove_tree(used)
        linux.unshare_mounts()
        self._enter(Path(tempfile.mkdtemp(prefix="trial-", dir=self._layers)))

    def _choose_storage(self) -> None:
        """Layers go on disk, or in memory where the disk cannot hold them, as in a container or on NFS."""
        self._layers.mkdir(exist_ok=True)
        try:
            self._try_overlay("disk")
            os.setxattr(self._layers / "disk", "user.gradmend", b"")
        except OSError:
            linux.mount("tmpfs", self._layers, "tmpfs")
            self._try_overlay("memory")

    def _try_overlay(self, name: str) -> None:
        empty = _made(self._layers / name / "empty")
        self._overlay(empty, empty, empty.parent)

    def _share_caches(self) -> dict[Path, Path]:
        """One layer for all trials over each folder of downloads, so that nothing is fetched or compiled twice."""
        home = Path.home()
        cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
        folders = [cache / "huggingface", cache / "torch", cache / "gradmend", home / ".keras"]
        folders += [Path(os.environ[name]) for name in ("HF_HOME", "TORCH_HOME") if os.environ.get(name)]
        shared = {}
        for folder in dict.fromkeys(folder.resolve() for folder in folders):
            if not any(path.is_relative_to(folder) for path in (*self._likely, *self._mounts)):
                view = _made(self._layers / "caches" / _name(folder) / "view")
                if not os.path.exists(folder) or self._is_overlaid(folder, view, self._layers / "caches"):
                    shared[folder] = view
        return shared

    def _enter(self, layer: Path) -> None:
        here, view = os.getcwd(), _made(layer / "view")
        self._mirror(_ROOT, layer)
        for folder, shared in self._caches.items():
            with suppress(OSError):  # Such a cache then lasts for one trial.
                linux.bind(shared, _made(_inside(view, folder)))
        linux.bind(self._scratch, _inside(view, self._scratch))
        linux.mount("tmpfs", _inside(view, self._layers), "tmpfs")
        os.chroot(view)
        os.chdir(here)

    def _mirror(self, path: Path, layer: Path) -> None:
        """Makes `path` appear in the view, where an empty file or folder or its parent's overlay holds its place."""
        target = _inside(layer / "view", path)
        below = [point for point in self._mounts if path in point.parents]
        nearest = [point for point in below if not any(other in point.parents for other in below)]
        if path in _KERNEL_FOLDERS:
            linux.bind(path, target, recursive=True)
            nearest = [point for point in nearest if path.name == "dev" and self._mounts[point] == "tmpfs"]
        elif self._mounts.get(path) == "autofs":  # A look inside would mount things.
            linux.bind(_made(layer / _name(path)), target)
            for point in nearest:
                _made(_inside(layer / "view", point))
        elif not os.path.isdir(path):
            self._mirror_file(path, target, layer)
        elif (below and not self._is_privileged) or not self._is_overlaid(path, target, layer):
            if below:
                self._mirror_entries(path, layer)
                return
            _bind_read_only(path, target)
        for point in nearest:
            self._mirror(point, layer)

    def _mirror_entries(self, folder: Path, layer: Path) -> None:
        """Without privileges, a folder that has a mount below it cannot be overlaid, though its entries can."""
        target = _inside(layer / "view", folder)
        linux.bind(_made(layer / _name(folder) / "entries"), target)
        try:
            names = set(os.listdir(folder))
        except OSError:  # One may be allowed through a folder, and not to list it.
            known = (*self._likely, *self._mounts, *map(Path, sys.path))
            names = {path.relative_to(folder).parts[0] for path in known if folder in path.parents}
        for name in names:
            path = folder / name
            has_mount = any(point.is_relative_to(path) for point in self._mounts)
            if os.path.islink(path):
                (target / name).symlink_to(os.readlink(path))
            elif has_mount or not ((path in self._copied or _is_small(path)) and _copy(path, target / name)):
                (target / name).mkdir(exist_ok=True) if os.path.isdir(path) else (target / name).touch()
                self._mirror(path, layer)

    def _mirror_file(self, path: Path, target: Path, layer: Path) -> None:
        if (path in self._copied or _is_small(path)) and _copy(path, layer / _name(path)):
            linux.bind(layer / _name(path), target)
        else:
            _bind_read_only(path, target)

    def _is_overlaid(self, folder: Path, target: Path, layer: Path) -> bool:
        try:
            self._overlay(folder, target, layer)
        except OSError:  # Some file systems cannot be, such as FAT.
            return False
        return True

    def _overlay(self, folder: Path, target: Path, layer: Path) -> None:
        upper, work = (_made(layer / _name(folder) / part) for part in ("upper", "work"))
        if layer != self._imports:  # A package may have made a temporary folder as it was imported.
            _copy(self._imports / _name(folder) / "upper", upper)
        upper.chmod(stat.S_IMODE(folder.stat().st_mode) | stat.S_IRWXU)
        for path in (*self._likely, *self._copied):
            if folder in path.parents:
                self._take_over(path, upper / path.relative_to(folder), is_whole=path in self._copied)
        with ExitStack() as stack:

            def spelled(path: Path) -> str:  # A comma or a colon in a name would end the option.
                stack.callback(os.close, handle := os.open(path, os.O_PATH))
                return f"/proc/self/fd/{handle}"

            options = f"lowerdir={spelled(folder)},upperdir={spelled(upper)},workdir={spelled(work)}"
            options += ",index=off,volatile," + ("redirect_dir=on" if self._is_privileged else "userxattr")
            linux.mount("overlay", target, "overlay", options=options)

    def _take_over(self, path: Path, copy: Path, is_whole: bool) -> None:
        """Puts the folders on the way to `path` into the layer, and `path` itself if `is_whole`.

        Without privileges, an overlay cannot rename a folder, or change what another user or group owns.
        """
        if self._is_privileged:
            return
        with suppress(OSError):
            copy.parent.mkdir(parents=True, exist_ok=True)
            if is_whole and not any(path in point.parents for point in self._mounts) and _copy(path, copy):
                if copy.is_dir():
                    os.setxattr(copy, "user.overlay.opaque", b"y")
            elif path.is_dir():
                copy.mkdir(exist_ok=True)


def _unshare() -> bool:
    """Says whether the process had the privilege to mount."""
    try:
        linux.unshare_mounts()
    except PermissionError:
        linux.unshare_user()
        linux.unshare_mounts()
        return False
    # The root of a rootless container may mount, with the limits of any other user.
    return Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]


def _bind_read_only(path: Path, target: Path) -> None:
    try:
        linux.bind(path, target)
    except OSError:  # The script could not have read it either.
        return
    linux.make_read_only(target)


def _copy(path: Path, copy: Path) -> bool:
    """Copies a file or a folder, unless it is too large or cannot be read."""
    try:
        entries = list(islice(path.rglob("*"), _MOST_COPIED_FILES)) if path.is_dir() else [path]
        size = sum(entry.lstat().st_size for entry in entries)
        if len(entries) == _MOST_COPIED_FILES or size > _MOST_COPIED_BYTES:
            return False
        if path.is_dir():
            shutil.copytree(path, copy, symlinks=True, copy_function=_copy_file, dirs_exist_ok=True)
        else:
            _copy_file(path, copy)
    except OSError:
        return False
    return True


def _copy_file(path: str | Path, copy: str | Path) -> None:
    if not os.path.isfile(path):
        raise OSError("a device or a pipe has no contents to copy")
    shutil.copy2(path, copy)


def _is_small(path: Path) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) <= _SMALL_BYTES


def _inside(view: Path, path: Path) -> Path:
    return view / path.relative_to(_ROOT)


def _name(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def _made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def remove_tree(folder: Path) -> None:
    """An overlay's work folder has no permissions. Links are never followed: they lead to the user's files."""
    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            with suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)
