"""Decides, step by step, which lost gradients are faults. Patience here is what keeps healthy code quiet."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from gradmend.diagnose import causes, host, intent, noise, numeric, partial, search
from gradmend.diagnose.causes import no_gradient_op, unused
from gradmend.diagnose.findings import Findings
from gradmend.diagnose.flow import Cut, Flow, Role, Stack, leaf
from gradmend.diagnose.optimizers import Optimizers
from gradmend.diagnose.picture import Picture
from gradmend.diagnose.recorder import Request, Source
from gradmend.diagnose.search import Verdict
from gradmend.diagnose.trends import Trends

_PATIENCE = 20  # steps that a source may go without a gradient while the others get theirs
_FLAT_PATIENCE = 100
_WARM_UP_PATIENCE = 2000  # a weight of zero on a term of the loss is often scheduled
_DYING_STEPS = 8  # zeros at the end of a run, for a source that once had a gradient
_MEASURE_AT = (1, 2, 8, 64)
_OVERFLOW_PATIENCE = 40  # loss scaling overflows on purpose, halving its scale each time
_SEARCHES = 3
_MOST_TRACKS = 20_000


@dataclass(slots=True)
class _Track:
    """One source over time."""

    name: str
    steps: int = 0
    fed: bool = False
    streak: int = 0
    """Steps since it last had a gradient."""
    searched: dict[Stack, int] = field(default_factory=dict)
    held: list[Verdict] = field(default_factory=list)
    """Cuts that may be deliberate, waiting to see whether the source is trained some other way."""
    is_cut: bool = False
    measured: int = 0
    flat: numeric.Flat | None = None
    floor: float = 0.0
    """The norm below which its gradient is taken for rounding noise."""
    total: int = 0
    fingerprint: Callable[[], object] | None = None
    value: object = None
    """Its fingerprint after the first step that left it without a gradient."""


@dataclass(slots=True)
class _Site:
    """One place that asks for gradients."""

    steps: int = 0
    drawn: set[tuple[int, bool]] = field(default_factory=set)
    spoiled: int = 0
    spoil_searches: int = 0
    spoil_reported: bool = False


class Judge:
    def __init__(self, findings: Findings, picture: Picture, optimizers: Optimizers) -> None:
        self._findings, self._picture = findings, picture
        self._trends = Trends(findings, optimizers)
        self._tracks: dict[Hashable, _Track] = {}
        self._sites: dict[Stack, _Site] = {}
        self._retired = 0

    @property
    def sources(self) -> int:
        return len(self._tracks) + self._retired

    @property
    def stalled(self) -> int:
        """Steps in which nothing had a gradient, for no reason that was found."""
        return self._trends.stalled() if self._findings.is_empty else 0

    def steps_at(self, stack: Stack) -> int:
        return self._sites[stack].steps if stack in self._sites else 0

    def check(self, request: Request) -> bool:
        """True if the next step should be recorded in full."""
        site = self._sites.get(request.stack) or self._sites.setdefault(request.stack, _Site())
        site.steps += request.steps
        tracks = [self._track(request.stack, index, source) for index, source in enumerate(request.sources)]
        shape = (len(tracks), bool(request.steps))  # a run can show what its trace could not
        is_new = shape not in site.drawn
        first = _linked(request) if is_new else None
        if request.steps:
            request = _without_noise(request, tracks, first)
        starved, spoiled = self._count(request, tracks)
        history = self._trends.check(request) if request.steps else None
        wanted = False
        if starved or spoiled or is_new or request.failed or request.has_new_cuts:
            flow = cache(lambda: first if is_new else _linked(request))
            if request.failed and (recorded := flow()):
                self._report(request, search.faults(recorded))
            wanted = self._starved(request, tracks, starved, flow) if starved else False
            if spoiled:
                wanted |= self._spoiled(request, site, spoiled, flow)
            if is_new or request.has_new_cuts:
                site.drawn.add(shape)
                self._survey(request, flow())
        site.spoiled = site.spoiled + request.steps if spoiled else 0
        if history is not None:
            self._picture.plot(request, site.steps, history)
        return wanted

    def _track(self, stack: Stack, index: int, source: Source) -> _Track:
        key = (stack, index) if source.key is None else source.key
        track = self._tracks.get(key)
        if track is None:
            if len(self._tracks) >= _MOST_TRACKS:  # a script that makes new variables at every step
                self._settle(self._tracks.pop(next(iter(self._tracks))))
                self._retired += 1
            track = self._tracks[key] = _Track(source.name)
        return track

    def _count(self, request: Request, tracks: list[_Track]) -> tuple[list[int], list[int]]:
        starved, spoiled = [], []
        for index, (track, norm) in enumerate(zip(tracks, request.norms, strict=True)):
            track.steps += request.steps
            if not norm:
                track.streak += request.steps
                starved.append(index)
            elif request.steps:
                if track.streak or track.held:
                    self._findings.withdraw(track.name)
                    track.streak, track.measured, track.flat, track.held = 0, 0, None, []
                track.fed = True
                if not math.isfinite(norm):
                    spoiled.append(index)
        return starved, spoiled

    def _starved(
        self, request: Request, tracks: list[_Track], starved: list[int], flow: Callable[[], Flow | None]
    ) -> bool:
        fresh = [index for index in starved if tracks[index].searched.get(request.stack, 0) < _SEARCHES]
        fresh = [i for i in fresh if request.sources[i].key is None or not tracks[i].is_cut or tracks[i].streak <= 1]
        wanted = False
        if fresh and (recorded := flow()) is not None:
            self._search(request, tracks, fresh, recorded)
        elif fresh:
            wanted = True
            for index in (index for index in fresh if request.norms[index] is None and not tracks[index].fed):
                # Should no step ever be recorded, as when one has millions of ops, this is all there is to say.
                tracks[index].held = tracks[index].held or ([] if tracks[index].is_cut else [_unseen(request, index)])
        zero = [index for index in starved if request.norms[index] == 0 and not tracks[index].is_cut]
        due = [index for index in zero if sum(tracks[index].streak >= n for n in _MEASURE_AT) > tracks[index].measured]
        if due:
            wanted |= not self._measure(request, tracks, due, everything=len(starved) == len(tracks))
        for index in starved:
            track = tracks[index]
            track.total = len(tracks)
            source = request.sources[index]
            if track.held and request.steps and request.norms[index] is None and not track.fingerprint:
                track.fingerprint = source.fingerprint
                track.value = source.fingerprint and source.fingerprint()
            if track.streak >= _PATIENCE and track.held:
                self._release(track)
            if track.flat and track.streak >= (_WARM_UP_PATIENCE if track.flat.role is Role.SCALE else _FLAT_PATIENCE):
                self._release_flat(track)
        return wanted

    def _search(self, request: Request, tracks: list[_Track], starved: list[int], flow: Flow) -> None:
        others_live = any(request.norms)
        for index in starved:
            tracks[index].searched[request.stack] = tracks[index].searched.get(request.stack, 0) + 1
            tracks[index].held = []
        for verdict in _structural(request, flow, starved):
            cause = causes.named(verdict.cut.cause)
            indices = verdict.sources
            for index in indices:
                tracks[index].is_cut = True
            if cause.name == "unused":  # such as the head of another task, or a block dropped at random
                indices = [
                    i for i in indices if not (tracks[i].fed and request.sources[i].key is not None and others_live)
                ]
                indices = [] if request.zeros_asked and others_live else indices
                indices = [i for i in indices if not intent.is_unrouted(request, i, flow)]
            if (cause.may_be_meant or verdict.cut.may_be_meant) and others_live:
                for index in (i for i in indices if not intent.is_frozen(request.sources[i], verdict.cut)):
                    tracks[index].held.append(verdict)
            elif indices:
                self._report(request, [replace(verdict, sources=indices)])

    def _measure(self, request: Request, tracks: list[_Track], zero: list[int], everything: bool) -> bool:
        measured = request.measure()
        if measured is None:
            return False
        for index in zero:
            tracks[index].measured = sum(tracks[index].streak >= n for n in _MEASURE_AT)
            tracks[index].flat = None
        # The whole flow has every branch, and a loop that may not run; the step itself may take only the cut ones.
        nodes = {index: node for index in zero if (node := measured.sources[index]) is not None}
        for verdict in search.Routes(measured.losses).verdicts(nodes, measured.nodes):
            for index in (index for index in verdict.sources if not tracks[index].fed):
                tracks[index].flat = numeric.Flat(replace(verdict, sources=[index]), Role.OTHER, False, False)
        loss = measured.loss if request.loss is None else request.loss
        stuck = everything and loss is not None and abs(loss) > 1e-3
        for flat in numeric.flat(measured, zero):
            track = tracks[flat.verdict.sources[0]]
            # A gradient that dies away is convergence, unless a unit died or a large loss cannot move.
            saturated = flat.role in (Role.SATURATE, Role.SOFTMAX, Role.FROM_LOGITS)
            is_weight = request.sources[flat.verdict.sources[0]].key is not None
            died = is_weight and saturated and not flat.at_rest
            if not saturated and intent.is_unrouted(request, flat.verdict.sources[0], measured):
                continue
            if not track.fed or (died and (stuck or (flat.hidden and abs(loss or 0.0) > 1e-3))):
                track.flat = flat
        return True

    def _spoiled(self, request: Request, site: _Site, bad: list[int], flow: Callable[[], Flow | None]) -> bool:
        streak = site.spoiled + request.steps
        if site.spoil_reported or (site.spoil_searches >= _OVERFLOW_PATIENCE // 4 and streak < _OVERFLOW_PATIENCE):
            return False
        site.spoil_searches += 1
        measured = request.measure()
        verdicts = numeric.non_finite(measured, bad) if measured else []
        if not verdicts:
            recorded = measured or flow()
            if recorded is None and streak < _SEARCHES:
                return True
            if recorded is not None and numeric.uses_half(recorded) and streak < _OVERFLOW_PATIENCE:
                return False
            guess = numeric.likeliest_singularity(recorded, bad) if recorded else None
            verdicts = [guess or Verdict(Cut("non-finite", "", request.stack, certain=False), bad)]
        site.spoil_reported = True
        self._report(request, verdicts)
        return False

    def _survey(self, request: Request, flow: Flow | None) -> None:
        """What is worth doing once for each place that asks for gradients."""
        if flow is None:
            return
        self._picture.draw(flow, request.sources)
        fed = [index for index, norm in enumerate(request.norms) if norm]
        for verdict in partial.cuts(flow) if fed and request.steps else ():
            if indices := [index for index in verdict.sources if request.norms[index]]:
                self._report(request, [replace(verdict, sources=indices)])
        for find in filter(None, (causes.named(name).in_flow for name in causes.names())):
            self._report(request, [Verdict(cut, fed) for cut in find(flow)])
        for node in flow.nodes:
            if node.role is Role.FROM_LOGITS and node.inputs and leaf(node.inputs[0].origin).role is Role.SOFTMAX:
                self._findings.note(causes.softmax_twice(node.place.blame))

    def _report(self, request: Request, verdicts: list[Verdict]) -> None:
        for verdict in verdicts:
            self._findings.add(verdict, _names(request.sources, verdict.sources), len(request.sources))

    def _release(self, track: _Track) -> None:
        for verdict in () if _has_moved(track) else track.held:
            self._findings.add(verdict, [track.name], track.total, tentative=True)
        track.held = []

    def _release_flat(self, track: _Track) -> None:
        if track.flat is not None:
            self._findings.add(track.flat.verdict, [track.name], track.total, tentative=True)
        track.flat = None

    def _settle(self, track: _Track) -> None:
        if _has_moved(track):
            self._findings.withdraw(track.name)
        if not track.fed or track.streak >= _SEARCHES:
            self._release(track)
        if track.fed and track.streak < max(_DYING_STEPS, track.steps // 4):
            return
        if track.flat and (track.steps > 1 or track.flat.role is not Role.STATIONARY):
            self._release_flat(track)

    def finish(self) -> None:
        """No more steps are coming: judge what was waiting."""
        self._trends.finish()
        for track in self._tracks.values():
            self._settle(track)
        self._findings.drop_consequences()


def _without_noise(request: Request, tracks: list[_Track], flow: Flow | None) -> Request:
    for index, floor in noise.floors(flow, request.norms).items() if flow else ():
        tracks[index].floor = floor
    if not any(track.floor for track in tracks):
        return request
    norms = list(request.norms)
    for index, (track, norm) in enumerate(zip(tracks, request.norms, strict=True)):
        if norm and norm < track.floor:
            norms[index] = 0.0
        elif norm:
            track.floor = 0.0  # the shapes have changed, as when a sequence grows past its first token
    return replace(request, norms=norms)


def _unseen(request: Request, index: int) -> Verdict:
    return Verdict(no_gradient_op.unseen(request), [index])


def _has_moved(track: _Track) -> bool:
    """A target network gets no gradient, and is trained all the same."""
    now = track.fingerprint and track.fingerprint()
    return now is not None and track.value is not None and now != track.value


def _linked(request: Request) -> Flow | None:
    flow = request.flow()
    if flow is not None:
        host.link_exits(flow)
    return flow


def _names(sources: Sequence[Source], indices: list[int]) -> list[str]:
    return [sources[index].name for index in indices]


def _structural(request: Request, flow: Flow, starved: list[int]) -> list[Verdict]:
    """Why these sources are starved, as far as the shape of the flow tells."""
    routes = search.Routes(flow.losses)
    verdicts, cut_off = [], {}
    for index in starved:
        node, bar = flow.sources[index], flow.barred.get(index)
        distance = routes.distance.get(node) if node is not None else None
        if bar is not None and (distance is not None or bar.cause == "integer-dtype"):
            verdicts.append(Verdict(bar, [index]))
        if distance is None and (bar is None or bar.cause != "integer-dtype"):
            verdicts.append(Verdict(unused.locate(request, index, flow), [index]))
        elif node is not None and distance and (bar is None or bar.cause != "integer-dtype"):
            cut_off[index] = node
        elif distance == 0 and bar is None and request.norms[index] is None:
            verdicts.append(_unseen(request, index))
    verdicts += routes.verdicts(cut_off, flow.nodes)
    if cut_off:  # each term of the loss may be cut in its own way
        for verdict in search.cuts_by_term(flow):
            if indices := [index for index in verdict.sources if index in cut_off]:
                verdicts.append(replace(verdict, sources=indices))
    return verdicts
