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
        if self._is_consequence(cut.cause, names):
            return
        if key not in self._found:
            self._found[key] = self._make(verdict, self._report.findings)
        finding = self._found[key]
        if finding is None:
            return
        finding.variables = list(dict.fromkeys([*finding.variables, *names]))
        finding.message = causes.headline(cut, finding.variables, total)
        for name in names if tentative else ():
            self._tentative.setdefault(name, []).append((key, cut, total))

    @property
    def is_empty(self) -> bool:
        """Whether nothing was found, not even something that the user has asked to ignore."""
        return not self._found and not self._ignore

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
        key = _key(cut)
        if key not in self._noted and key not in self._found:
            self._noted.add(key)
            if (note := self._make(Verdict(cut, []), self._report.notes)) is not None:
                note.message = cut.what

    def _is_consequence(self, cause: str, names: list[str]) -> bool:
        """Whether an earlier finding brings this one about."""
        return any(
            cause in causes.named(other.cause).leads_to
            and not (other.variables and set(other.variables).isdisjoint(names))
            for other in self._report.findings
        )

    def drop_consequences(self) -> None:
        """Some causes are known only at the end, after what they led to."""
        for finding in list(self._report.findings):
            if self._is_consequence(finding.cause, finding.variables):
                self._report.findings.remove(finding)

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
            facts=dict(cut.facts),
        )
        into.append(finding)
        self.fresh.append(finding)
        return finding


def _key(cut: Cut) -> _Key:
    return (cut.cause, cut.stack[0].file, cut.stack[0].line) if cut.stack else (cut.cause, "", 0)
