"""Tries the repairs' patches on one cut after another, until the script trains or nothing more can be proved."""

import difflib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path

from gradmend.diagnose.report import Finding
from gradmend.fix import contest, proof, repairs
from gradmend.fix.project import Project, Texts
from gradmend.fix.repairs.site import Patch, Site, Target
from gradmend.fix.sources import SourceError, moved_line, split_lines
from gradmend.fix.trials.jobs import Diagnosis
from gradmend.fix.trials.meter import Extent, Measurement
from gradmend.fix.trials.runner import Trials

_MOST_PATCHES = 24
_MOST_REPAIRS = 8
_MOST_RIVALS = 3
_MEASURED = Extent(requests=6)


@dataclass(frozen=True)
class Repair:
    """A patch and the finding that it answers, whose line is that of the original file."""

    finding: Finding
    patch: Patch


@dataclass(frozen=True)
class Version:
    texts: Texts
    repairs: tuple[Repair, ...]
    diagnosis: Diagnosis
    evidence: tuple[str, ...] = ()

    @property
    def blocking(self) -> list[Finding]:
        """An unused variable does not keep the others from training. A note may be what is left of a mended cut."""
        mended = {repair.finding.cause for repair in self.repairs}
        findings = [found for found in self.diagnosis.findings if found.cause != "unused" or found.cause in mended]
        return findings + [note for note in self.diagnosis.notes if note.cause in mended]


@dataclass
class Outcome:
    original: Diagnosis
    mended: Version | None = None
    rejected: list[tuple[Repair, str]] = field(default_factory=list)
    withheld: list[Repair] = field(default_factory=list)
    """Approximate repairs that were not asked for, and so not tried."""
    problems: list[str] = field(default_factory=list)
    standings: list[tuple[Version, float]] = field(default_factory=list)
    """Rival patches, each with the original loss at the weights that it has trained."""
    first_loss: float = 0.0


class Mender:
    def __init__(self, project: Project, trials: Trials, progress: Callable[[Repair], None]) -> None:
        self._project, self._trials, self._progress = project, trials, progress
        self._diagnoses: dict[frozenset[tuple[Path, str]], Diagnosis] = {}
        self._measurements: dict[tuple[object, ...], Measurement] = {}
        self._verdicts: dict[tuple[object, ...], proof.Verdict] = {}
        self._seen: set[tuple[object, ...]] = set()
        self._approximate = False
        self._has_offer = False
        self._outcome = Outcome(self._diagnose({}))

    def mend(self, approximate: bool) -> Outcome:
        """Exact repairs have the first turn, even where approximate ones are allowed."""
        outcome = self._outcome
        for self._approximate in (False, True)[: 1 + approximate]:
            self._seen.clear()
            proved = self._explore(Version({}, (), outcome.original), outcome.original.findings)
            if (first := next(proved, None)) and not first.blocking:
                outcome.mended = self._best(first, proved) if self._approximate else first
                break
            outcome.mended = first or outcome.mended
        if approximate:
            outcome.withheld.clear()
        return outcome

    def _best(self, first: Version, others: Iterator[Version]) -> Version:
        self._has_offer = True
        found = [first, *islice((other for other in others if not other.blocking), _MOST_RIVALS - 1)]
        rivals = list({frozenset(version.texts.items()): version for version in reversed(found)}.values())[::-1]
        if len(rivals) == 1 or not (before := self._compare(first)[0].requests):
            return first
        request = min(proof.mended_sources(before, self._compare(first)[1].requests), default=0)
        request = min(request, len(before) - 1)
        losses = [
            contest.original_loss_after(self._trials, self._project.encoded(rival.texts), request) for rival in rivals
        ]
        self._outcome.standings = list(zip(rivals, losses, strict=True))
        self._outcome.first_loss = before[request].loss
        return rivals[contest.winner(before[request].loss, losses)]

    def _explore(self, version: Version, cuts: list[Finding]) -> Iterator[Version]:
        """The proved versions that go on from `version` by mending one of `cuts`, likeliest first."""
        for cut in cuts if len(version.repairs) < _MOST_REPAIRS else ():
            advanced: list[Patch] = []
            for attempt in self._attempts(version, cut, advanced):
                if objection := self._objection(version, attempt, cut):
                    self._reject(attempt, objection)
                else:
                    advanced.append(attempt.repairs[-1].patch)
                    yield from self._continue(version, attempt, [other for other in cuts if other is not cut])
            if advanced:  # The other cuts have been tried behind this one.
                break

    def _continue(self, parent: Version, version: Version, others: list[Finding]) -> Iterator[Version]:
        if found := next(further := self._explore(version, version.blocking), None):
            yield found
            yield from further
        elif objection := self._leftover(version):
            self._reject(version, objection)
        elif not (verdict := self._prove(version)).objection:
            yield replace(version, evidence=verdict.evidence)
        else:
            self._reject(version, verdict.objection)
            if verdict.slope_differs:
                # Once some gradient arrives, a cut on a second path may be no finding any more.
                moved = (self._moved(finding, parent.texts, version.texts) for finding in others)
                yield from self._explore(version, [*filter(None, moved), *version.diagnosis.notes])

    def _attempts(self, version: Version, cut: Finding, advanced: list[Patch]) -> Iterator[Version]:
        placed = self._placed(cut, version.texts)
        try:
            for patch in self._patches(version, cut):
                repair = Repair(placed, patch)
                is_respelling = patch.form_of and any(patch.form_of is other.form_of for other in advanced)
                if is_respelling or (patch.is_last_resort and self._has_offer):
                    continue
                if patch.is_approximate and not self._approximate:
                    self._outcome.withheld.append(repair)
                    continue
                texts = {**version.texts, **patch.texts()}
                key = (frozenset(texts.items()), patch.exact, patch.same_loss)
                is_idle = all(text == self._project.text(version.texts, path) for path, text in texts.items())
                if is_idle or key in self._seen or len(self._seen) >= _MOST_PATCHES:
                    continue
                self._seen.add(key)
                if key[0] not in self._diagnoses:
                    self._progress(repair)
                yield Version(texts, (*version.repairs, repair), self._diagnose(texts))
        except SourceError as error:
            self._outcome.problems.append(str(error))

    def _patches(self, version: Version, cut: Finding) -> Iterator[Patch]:
        if cut.file is None:
            return iter(())
        site = Site(
            cut,
            open=partial(self._project.document, version.texts),
            measure=lambda: self._measure(version.texts),
            recognise=lambda texts: self._trials.recognise(self._project.encoded({**version.texts, **texts})),
            approximate=self._approximate,
        )
        return repairs.propose(site)

    def _objection(self, before: Version, after: Version, cut: Finding) -> str:
        """Why `after` is no step forward. A crash may still be one, if it is the next cut."""
        diagnosis = after.diagnosis
        if diagnosis.error and (diagnosis.is_ours or not after.blocking):
            return f"the script raises {diagnosis.error}"
        if gap := next((gap for gap in diagnosis.gaps if gap not in before.diagnosis.gaps), ""):
            return f"the patched copy cannot be checked: {gap}"
        line = self._moved(cut, before.texts, after.texts)
        for finding in (*diagnosis.findings, *diagnosis.notes):
            if (finding.cause, finding.file) != (cut.cause, cut.file):
                continue
            if (
                finding.line == line.line
                if line
                else finding.op == cut.op and not self._moved(finding, after.texts, before.texts)
            ):
                return "the cut is still there"
        return ""

    def _leftover(self, version: Version) -> str:
        """Why the findings that remain rule out offering `version`."""
        original = self._outcome.original
        known = {(finding.cause, finding.file, finding.line) for finding in original.findings}
        starved = {name for finding in original.findings for name in finding.variables}
        for finding in version.diagnosis.findings:
            placed = self._placed(finding, version.texts)
            was_hidden = finding.cause == "unused" and (not original.steps or starved.issuperset(finding.variables))
            if (placed.cause, placed.file, placed.line) not in known and not was_hidden:
                return f"it leads to a new finding on line {placed.line}: {finding.message}"
        if version.diagnosis.error:
            return f"the script still raises {version.diagnosis.error}"
        return "" if version.diagnosis.steps or not original.steps else "the script takes no gradient"

    def _prove(self, version: Version) -> proof.Verdict:
        patches = [repair.patch for repair in version.repairs]
        key = (frozenset(version.texts.items()), *((patch.exact, patch.same_loss) for patch in patches))
        if key not in self._verdicts:
            self._verdicts[key] = self._judge(version, patches)
        return self._verdicts[key]

    def _judge(self, version: Version, patches: list[Patch]) -> proof.Verdict:
        patched, verdict = self._project.encoded(version.texts), proof.Verdict()
        if of_gradients := [patch for patch in patches if patch.target in (Target.GRADIENT, Target.CARRY)]:
            before, after = self._compare(version)
            is_carry = all(patch.target is Target.CARRY for patch in of_gradients)
            if is_carry and not proof.keeps_first_gradient(before, after):
                return proof.Verdict("it also changes the gradient of the first step")
            verdict = proof.prove(
                before,
                after,
                lambda nudge: self._trials.measure(patched, Extent(nudge.request + 1), nudge),
                same_loss=all(patch.same_loss for patch in patches),
                exact=all(patch.exact for patch in of_gradients),
            )
        if verdict.objection or len(of_gradients) == len(patches):
            return verdict
        must_learn = any(patch.target is Target.MODEL for patch in patches)
        trained = proof.prove_training(self._trials.train(patched), must_learn)
        return replace(trained, evidence=verdict.evidence + trained.evidence)

    def _compare(self, version: Version) -> tuple[Measurement, Measurement]:
        """Runs of the original and of `version`: up to the request that was starved, if that shows the repair."""
        starved = {name for finding in self._outcome.original.findings for name in finding.variables}
        short = Extent(_MEASURED.requests, max(len(starved), 1))
        before = self._measure({}, short)
        if not short.is_reached(before.requests):
            return before, self._measure(version.texts)
        if len(version.repairs) <= len(self._outcome.original.findings):
            after = self._measure(version.texts, Extent(len(before.requests)))
            if proof.mended_sources(before.requests, after.requests):
                return before, after
        return self._measure({}), self._measure(version.texts)

    def _reject(self, version: Version, objection: str) -> None:
        self._outcome.rejected.append((version.repairs[-1], objection))

    def _diagnose(self, texts: Texts) -> Diagnosis:
        if (key := frozenset(texts.items())) not in self._diagnoses:
            self._diagnoses[key] = self._trials.diagnose(self._project.encoded(texts))
        return self._diagnoses[key]

    def _measure(self, texts: Texts, extent: Extent = _MEASURED) -> Measurement:
        if (key := (frozenset(texts.items()), extent)) not in self._measurements:
            # An original that never got to a gradient has a loss only if it happens to run op by op.
            hurry = not texts and not self._outcome.original.steps
            self._measurements[key] = self._trials.measure(self._project.encoded(texts), extent, hurry=hurry)
        return self._measurements[key]

    def _moved(self, finding: Finding, source: Texts, target: Texts) -> Finding | None:
        """The finding as it would read in another version; None if its own line differs there."""
        stack = []
        for position in finding.stack:
            path, line = Path(position.file), position.line
            if path in source or path in target:
                line = moved_line(self._project.text(source, path), self._project.text(target, path), line) or 0
            stack.append(position._replace(line=line))
        return (
            replace(finding, stack=tuple(filter(lambda place: place.line, stack))) if stack and stack[0].line else None
        )

    def _placed(self, finding: Finding, texts: Texts) -> Finding:
        """The finding at the nearest line of the original file."""
        path = Path(finding.position.file)
        if path not in texts:
            return finding
        new, old = ([row.strip() for row in split_lines(self._project.text(which, path))] for which in (texts, {}))
        edits = difflib.SequenceMatcher(None, new, old, autojunk=False)
        index = finding.position.line - 1
        _, start, _, old_start, old_end = next(edit for edit in edits.get_opcodes() if edit[1] <= index < edit[2])
        line = max(min(old_start + index - start + 1, old_end), 1)
        return replace(finding, stack=(finding.position._replace(line=line), *finding.stack[1:]))

    def remaining(self) -> list[Finding]:
        """The findings that no proved patch answers, at their lines in the original files."""
        mended = self._outcome.mended
        if mended is None:
            return self._outcome.original.findings
        left = [*mended.diagnosis.findings, *(note for note in mended.diagnosis.notes if note in mended.blocking)]
        return [self._placed(finding, mended.texts) for finding in left]

    def notes(self) -> list[Finding]:
        """The cuts that may be meant, which the proof takes as they are."""
        mended = self._outcome.mended
        notes = (note for note in mended.diagnosis.notes if note not in mended.blocking) if mended else ()
        return [self._placed(note, mended.texts) for note in notes if mended]
