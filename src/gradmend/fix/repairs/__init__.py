"""The repairs, keyed by cause. Each yields patches, likeliest first; none of them has to be right.

The repairs here serve every framework. Those of one framework are in its `mending.rules`, and have the first turn.
"""

from collections.abc import Iterator

from gradmend.fix import support
from gradmend.fix.repairs import (
    callbacks,
    detours,
    finite_differences,
    flat,
    indices,
    losses,
    metrics,
    singularities,
    state,
    steps,
    stops,
    unused,
    updates,
)
from gradmend.fix.repairs.site import Patch, Repair, Site

_SURROGATES: list[Repair] = [
    losses.pass_logits,
    losses.pass_probabilities,
    metrics.trainable_metric,
    indices.ranks,
    indices.choices,
    steps.masked_sum,
    steps.surrogates,
]

REPAIRS: dict[str, list[Repair]] = {
    "left-framework": [
        callbacks.call_directly,
        detours.bring_inside,
        *_SURROGATES,
        callbacks.call_opaquely,
        finite_differences.around_detour,
    ],
    "python-callback": [callbacks.call_directly, metrics.trainable_metric, callbacks.call_opaquely],
    "discrete-op": _SURROGATES,
    "no-gradient-op": _SURROGATES,
    "state-write": [
        state.drop_wrapper,
        state.use_written_value,
        state.lend_to_layer,
        state.loss_for_metric,
        metrics.trainable_metric,
    ],
    "stop-gradient": [stops.rebracket, stops.remove_stop],
    "non-finite": [
        singularities.fuse,
        singularities.guard_unused_branch,
        singularities.safe_forms,
        losses.fill_missing_targets,
    ],
    "flat-region": [flat.sigmoid_for_lone_softmax, flat.sigmoid_for_softmax_call, steps.surrogates, flat.leak],
    "unused": [unused.read_own_parameter, unused.chain_layers],
    "vanishing": [flat.replace_sigmoids],
    "broadcast-loss": [losses.match_shapes],
    "not-updated": [updates.return_update, updates.keep_update],
    "exploding": [updates.lower_rate],
}


def propose(site: Site) -> Iterator[Patch]:
    if site.statement is None:
        return
    spellings = [support.spelling(name) for name in support.names()]
    last_resorts = (getattr(spelling, "LAST_RESORTS", {}) for spelling in spellings)
    for table in (*(spelling.REPAIRS for spelling in spellings), REPAIRS, *last_resorts):
        for repair in table.get(site.finding.cause, ()):
            for patch in repair(site):
                for spelling in spellings:
                    getattr(spelling, "tidy", lambda site, edit: None)(site, patch.edit)
                yield patch
