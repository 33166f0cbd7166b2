"""SARIF 2.1.0, the format that code-scanning services and editors read."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from gradmend import __version__
from gradmend.ci.entries import NOT_CHECKED, Entry, path_from
from gradmend.diagnose import causes

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_ROOT = "SRCROOT"


def render(entries: Iterable[Entry], root: Path) -> str:
    entries = list(entries)
    results = [entry for entry in entries if entry.rule != NOT_CHECKED]
    gaps = [{"level": gap.level, "message": _message(gap)} for gap in entries if gap.rule == NOT_CHECKED]
    rules = [_rule(name) for name in dict.fromkeys(entry.rule for entry in results)]
    run = {
        "tool": {"driver": {"name": "gradmend", "semanticVersion": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": not gaps, "toolExecutionNotifications": gaps}],
        "originalUriBaseIds": {_ROOT: {"uri": root.as_uri().removesuffix("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "results": [_result(entry, root) for entry in results],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(name: str) -> dict[str, object]:
    if name not in causes.names():
        return {"id": name}
    cause = causes.named(name)
    return {
        "id": name,
        "shortDescription": {"text": f"The model does not learn because {cause.summary}"},
        "help": {"text": cause.explanation, "markdown": cause.explanation},
    }


def _message(entry: Entry) -> dict[str, str]:
    return {"text": entry.message}


def _result(entry: Entry, root: Path) -> dict[str, object]:
    locations = [{"physicalLocation": _place(entry, root)}] if entry.file else []
    return {"ruleId": entry.rule, "level": entry.level, "message": _message(entry), "locations": locations}


def _place(entry: Entry, root: Path) -> dict[str, object]:
    path = path_from(root, entry.file)
    relative = {"uri": quote(os.fsencode(path.as_posix())), "uriBaseId": _ROOT}
    region = {"startLine": entry.line or 1, "startColumn": entry.column, "endColumn": entry.end_column}
    return {
        "artifactLocation": {"uri": path.as_uri()} if path.is_absolute() else relative,
        "region": {name: value for name, value in region.items() if value},
    }
