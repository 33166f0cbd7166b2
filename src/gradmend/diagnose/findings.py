"""Gathers verdicts into one finding per line and cause."""

from collections.abc import Collection

from gradmend.diagnose import causes, ignoring, source
from gradmend.diagnose.flow import Cut
from gradmend.diagnose.report import Finding, Report
from gradmend.diagnose.search import Verdict

_Key = tuple[str, str, int]


class Findings:
    def __init__(self, report: Report, ignore: Collection[str]) -> None:
        self._report, self._ignore = report, ignore
        self._found: dict[_Key, Finding | None] = {}
        self._noted: set[_Key] = set()
        self._tentative: dict[str, list[tuple[_Key, Cut, int]]] = {}
        self.fresh: list[Finding] = []
        """Findings and notes that nobody has been shown yet."""
        self.withdrawn: list[Finding] = []
        """Findings that were shown, and have turned out to be wrong."""

    def add(self, verdict: Verdict, names: list[str], total: int, tentative: bool = False) -> None:
        if names and not (names := ignoring.kept(names, self._ignore)):
            return
        cut, key = verdict.cut, _key(verdict.cut)
        if key not in self._found:
            self._found[key] = self._make(verdict, self._report.findings)
        finding = self._found[key]
        if finding is None:
            return
        finding.variables = list(dict.fromkeys([*finding.variables, *names]))
        finding.message = causes.headline(cut, finding.variables, total)
        for name in names if tentative else ():
            self._tentative.setdefault(name, []).append((key, cut, total))

    def withdraw(self, name: str) -> None:
        """A source that seemed starved has had a gradient after all."""
        for key, cut, total in self._tentative.pop(name, ()):
            finding = self._found.get(key)
            if finding is None or name not in finding.variables:
                continue
            finding.variables.remove(name)
            finding.message = causes.headline(cut, finding.variables, total)
            if not finding.variables:
                self._report.findings.remove(finding)
                del self._found[key]
                if not any(finding is unshown for unshown in self.fresh):
                    self.withdrawn.append(finding)

    def note(self, cut: Cut) -> None:
        """A slip whose whole message is `cut.what`."""
        self._note(Verdict(cut, []), cut.what, [])

    def note_term(self, verdict: Verdict, names: list[str]) -> None:
        what = verdict.cut.what or causes.named(verdict.cut.cause).what
        self._note(verdict, f"{what} leaves one term of the loss without a gradient", names)

    def _note(self, verdict: Verdict, message: str, names: list[str]) -> None:
        if names and not (names := ignoring.kept(names, self._ignore)):
            return
        key = _key(verdict.cut)
        if key not in self._noted and key not in self._found:
            self._noted.add(key)
            if (note := self._make(verdict, self._report.notes)) is not None:
                note.message, note.variables = message, names

    def _make(self, verdict: Verdict, into: list[Finding]) -> Finding | None:
        cut = verdict.cut
        if cut.cause in self._ignore or (cut.stack and source.is_ignored(cut.stack[0])):
            return None
        finding = Finding(
            cause=cut.cause,
            stack=cut.stack,
            message="",
            help=causes.advice(cut),
            certainty="certain" if cut.certain else "likely",
            op=cut.op,
            label=cut.label or (causes.named(cut.cause).label if cut.cause in causes.names() else ""),
            path=verdict.path,
            layer=verdict.layer,
            excerpt=source.excerpt(cut.stack[0]) if cut.stack else [],
        )
        into.append(finding)
        self.fresh.append(finding)
        return finding


def _key(cut: Cut) -> _Key:
    return (cut.cause, cut.stack[0].file, cut.stack[0].line) if cut.stack else (cut.cause, "", 0)
