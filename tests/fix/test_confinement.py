"""A trial sees the user's files and its own writes, and changes none of them. Every file here is the test's own."""

import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gradmend.fix.trials import worker
from tests.fix.toolkit import write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux confines trials")
IS_ROOT = sys.platform == "linux" and os.geteuid() == 0
# Root without the privilege to mount takes the same way as any other user.
UNPRIVILEGED = ["setpriv", "--bounding-set", "-sys_admin"] if IS_ROOT else []
USERS = {"as is": [], "unprivileged": UNPRIVILEGED} if IS_ROOT else {"as is": []}
NO_NAMESPACES = [
    *("unshare", "--user", "--map-root-user", "sh", "-c"),
    'echo 0 > /proc/sys/user/max_user_namespaces && exec setpriv --bounding-set -sys_admin "$@"',
    "sh",
]
NAMES = ("best.pt", "model.h5", "train.log", "notes.txt", "runs/results.csv", "old/a.txt", "../elsewhere/data.txt")

PYTHON_WRITERS = """
import mmap, multiprocessing, os, pathlib, shutil, sqlite3, subprocess, sys, tempfile

elsewhere = pathlib.Path(sys.argv[1])
assert open("train.log").read() == (elsewhere / "data.txt").read_text() == "good"
open("train.log", "w").write("new")
(elsewhere / "data.txt").write_text("new")
(elsewhere / "more.txt").write_text("new")
assert open("train.log").read() == open("link").read() == "new"
open("link", "a").write("er")
open(f"/proc/self/cwd/best.pt", "w").close()
with open("notes.txt", "r+b") as file:
    mmap.mmap(file.fileno(), 0)[:1] = b"w"
os.chmod("notes.txt", 0o600)
shutil.rmtree("runs")
os.mkdir("runs")
assert os.listdir("runs") == []
os.rename("old", "older")
assert os.listdir("older") == ["a.txt"]
sqlite3.connect("results.db").execute("create table runs (loss)")
subprocess.run(f"echo child > model.h5 && rm {elsewhere}/data.txt", shell=True, check=True)
assert open("model.h5").read() == "child\\n" and not (elsewhere / "data.txt").exists()
with multiprocessing.Pool(1) as pool:
    pool.map(os.remove, ["train.log"])
tempfile.mkdtemp()
"""
FRAMEWORK_WRITERS = """
import h5py, tensorflow as tf, torch

w = torch.ones(3, requires_grad=True)
torch.save(w, "best.pt")
with h5py.File("model.h5", "w") as file:
    file["w"] = [1.0]
tf.io.write_file("train.log", "new")
tf.io.gfile.rmtree("runs")
tf.train.Checkpoint(w=tf.Variable(1.0)).save("old/model")
assert torch.load("best.pt").equal(w) and h5py.File("model.h5")["w"][0] == 1 and open("train.log").read() == "new"
optimizer = torch.optim.SGD([w], 0.01)
try:
    while True:
        optimizer.zero_grad()
        w.sin().sum().backward()
        optimizer.step()
finally:
    torch.save(w, "notes.txt")
"""
ENDLESS = """
import ctypes, os, subprocess, sys, time

open("train.log", "w").close()
child = "import time\\nwhile True: open('best.pt', 'w').close(); time.sleep(0.01)"
subprocess.Popen([sys.executable, "-c", child, sys.argv[1]], start_new_session=True)
try:
    time.sleep(600)
finally:
    os.remove("notes.txt")
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my project: a,b"
    for name in NAMES:
        (path := Path(os.path.normpath(folder / name))).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("good")
    (folder / "link").symlink_to(tmp_path / "elsewhere" / "data.txt")
    for name in ("temp", "home"):
        (tmp_path / name).mkdir()
    return folder


def state(project):
    paths = (path for path in project.parent.rglob("*") if path.name != "temp")
    return {
        path: ((status := path.lstat()).st_mode, status.st_mtime_ns, path.is_file() and path.read_bytes())
        for path in paths
    }


def start(project, *words, user=(), **options):
    places = {"TMPDIR": str(project.parent / "temp"), "HOME": str(project.parent / "home")}
    command = [*user, sys.executable, "-m", "gradmend", "fix", *map(str, words)]
    options = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, **options}
    return subprocess.Popen(command, cwd=project, env={**os.environ, **places}, text=True, **options)


def finish(process):
    said = process.communicate(timeout=600)[1]
    return process.returncode, said


def processes_naming(text):
    found = []
    for entry in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [words] if text.encode() in (words := entry.read_bytes()) else []
        except OSError:
            continue
    return found


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("user", USERS)
def test_python_and_child_processes_by_any_path(project, user):
    write(project, PYTHON_WRITERS)
    before = state(project)
    status, said = finish(start(project, "train.py", project.parent / "elsewhere", user=USERS[user]))
    assert status == 0 and "Nothing to mend" in said, said
    assert state(project) == before


@pytest.mark.slow
def test_the_frameworks_writers_and_a_finally_block(project):
    write(project, FRAMEWORK_WRITERS)
    before = state(project)
    status, said = finish(start(project, "--steps", "3", "train.py", user=UNPRIVILEGED))
    assert status == 0 and "3 steps" in said, said
    assert state(project) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupt_or_a_kill_leaves_no_change_no_process_and_no_scratch(project, number):
    write(project, ENDLESS)
    before, tag = state(project), str(project.parent)
    process = start(project, "--write", "train.py", tag, user=UNPRIVILEGED)
    wait_until(lambda: any(b"while True" in words for words in processes_naming(tag)))
    process.send_signal(number)
    status, said = finish(process)
    assert (status, "No file was changed" in said) == ((130, True) if number == signal.SIGINT else (-number, False))
    wait_until(lambda: not processes_naming(tag))
    assert state(project) == before


@pytest.mark.skipif(not IS_ROOT, reason="it takes root to give files away")
def test_a_project_that_belongs_to_a_group(project):
    other = project.parent / "elsewhere"
    write(
        project,
        "import sys\nopen('runs/results.csv', 'w')\nopen(sys.argv[1] + '/new.txt', 'w')\nopen('new.txt', 'w')\n",
    )
    for path in (project, other, project / "runs", project / "runs" / "results.csv"):
        shutil.chown(path, group=4321)
    before = state(project)
    status, said = finish(start(project, "train.py", other, user=UNPRIVILEGED))
    assert status == 0, said
    assert state(project) == before


@pytest.mark.parametrize("user", USERS)
def test_a_project_with_a_mount_inside(project, user):
    (project / "disk").mkdir()
    (project / "best.pt").write_bytes(bytes(1 << 20))
    write(
        project, "import os\nopen('disk/data.txt', 'r+').write('new')\nopen('best.pt', 'w')\nos.remove('train.log')\n"
    )
    before = state(project)
    own_mounts = ["unshare", "--mount", *([] if IS_ROOT else ["--map-root-user"])]
    mounted = [*own_mounts, "sh", "-c", 'mount --bind ../elsewhere disk && exec "$@"', "sh", *USERS[user]]
    status, said = finish(start(project, "train.py", user=mounted))
    assert status == 0, said
    assert state(project) == before


def test_without_namespaces_it_refuses_unless_it_is_told(project):
    write(project, "open('train.log', 'w')\n")
    before = state(project)
    status, said = finish(start(project, "train.py", user=NO_NAMESPACES))
    assert status == 2 and "--unconfined" in said and state(project) == before
    assert finish(start(project, "--unconfined", "train.py", user=NO_NAMESPACES))[0] == 0
    assert (project / "train.log").read_text() == ""


@pytest.mark.parametrize(("answer", "status", "text"), [("\n", 2, "good"), ("y\n", 0, "")])
def test_without_namespaces_it_asks_at_a_terminal(project, answer, status, text):
    write(project, "open('train.log', 'w')\n")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer.encode())
    assert finish(start(project, "train.py", user=NO_NAMESPACES, stdin=terminal, stderr=terminal))[0] == status
    assert b"Run it all the same?" in os.read(keyboard, 1 << 16) and (project / "train.log").read_text() == text
    os.close(keyboard)
    os.close(terminal)


def test_trackers_are_off_even_where_the_script_asks_for_them(project, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", str(project / "store"))
    write(project, "def init(mode=None):\n    return mode\n", "wandb.py")
    write(
        project,
        """
        import os, wandb
        assert wandb.init(mode="online") == os.environ["WANDB_MODE"] == "disabled"
        assert "MLFLOW_TRACKING_URI" not in os.environ
        """,
    )
    status, said = finish(start(project, "train.py"))
    assert status == 0, said


def test_a_worker_that_has_opened_a_gpu_no_longer_forks(project, monkeypatch):

    monkeypatch.setattr(worker, "_GPU_DEVICES", (str(project / "best.pt"),))
    assert not worker._has_opened_gpu()
    with open(project / "best.pt"):
        assert worker._has_opened_gpu()
