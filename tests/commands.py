"""Runs Python and the `gradmend` command in real processes."""

import os
import subprocess
import sys

# On a CI server these change what pytest and gradmend print.
OF_CI_SERVERS = {"CI", "BUILD_NUMBER", "GITHUB_WORKSPACE"}


def python(folder, *words, **environment):
    inherited = {name: value for name, value in os.environ.items() if name not in OF_CI_SERVERS}
    return subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=folder,
        env=inherited | {"PYTHONIOENCODING": "utf-8"} | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )


def gradmend(folder, *words, **environment):
    return python(folder, "-m", "gradmend", *words, **environment)
