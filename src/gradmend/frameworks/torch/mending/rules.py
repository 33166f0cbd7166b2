"""PyTorch's spelling and its own repairs."""

from gradmend.fix.dialect import Dialect
from gradmend.fix.repairs.site import Repair
from gradmend.frameworks.torch.mending import carried, graphs, libraries, parameters, updates, writes
from gradmend.frameworks.torch.mending.flags import drop_pasted_flags as tidy

__all__ = ["DIALECT", "REPAIRS", "tidy"]

DIALECT = Dialect(
    package="torch",
    module="torch",
    modules={"torch": ("torch",), "nn": ("torch.nn",)},
    names={
        **{name: f"nn.functional.{name}" for name in ("softplus", "one_hot", "leaky_relu")},
        "cast": "as_tensor",
        "expand_dims": "unsqueeze",
        "log_sigmoid": "nn.functional.logsigmoid",
        "max": "amax",
        "min": "amin",
        "power": "pow",
        "stop_gradient": "detach",
        "tensor": "as_tensor",
    },
    cross_entropies=(
        "{nn}.functional.cross_entropy({0}, {1})",
        "{nn}.functional.cross_entropy({0}, {1:p}.long())",
        "{nn}.functional.cross_entropy({0:p}.flatten(0, -2), {1:p}.flatten().long())",
    ),
)

_TO_OPTIMIZER: list[Repair] = [
    libraries.load_trainable,
    parameters.make_optimizer_later,
    updates.update_in_place,
    parameters.flag_last,
    parameters.keep_leaf,
    parameters.make_layer_once,
    parameters.register,
    parameters.hand_to_optimizer,
]
_BETWEEN_STEPS: list[Repair] = [carried.restart_total, carried.compute_in_loop, carried.detach_carried]

REPAIRS: dict[str, list[Repair]] = {
    "stop-gradient": [graphs.drop_data, graphs.detach_for_first_loss, graphs.create_graph],
    "outside-tape": [
        libraries.checkpoint_without_reentry,
        libraries.score_generated_tokens,
        updates.update_in_place,
        graphs.record_again,
        graphs.create_graph,
    ],
    "unused": [updates.add_parentheses, updates.add_backward],
    "discrete-op": [libraries.reparameterise],
    "left-framework": [graphs.create_graph],
    "state-write": [updates.reorder, parameters.lend_tensor],
    "not-watched": [*_TO_OPTIMIZER, graphs.create_graph, graphs.require_gradient, parameters.unfreeze],
    "not-updated": [
        updates.add_parentheses,
        libraries.return_loss,
        updates.reorder,
        updates.add_step,
        updates.add_backward,
        updates.step_schedule,
        *_TO_OPTIMIZER,
        updates.step_schedule_per_epoch,
        libraries.keep_weights_in_float32,
    ],
    "not-cleared": [updates.add_parentheses, updates.add_clearing],
    "overwritten": [
        writes.out_of_place,
        writes.clone_around_item,
        carried.detach_for_other_model,
        writes.step_last,
        carried.compute_in_forward,
        carried.compute_again,
        *_BETWEEN_STEPS,
        writes.drop_inplace_flag,
    ],
    "stale-graph": [
        parameters.flag_last,
        graphs.create_graph,
        carried.compute_in_forward,
        carried.detach_for_other_model,
        carried.compute_again,
        *_BETWEEN_STEPS,
        carried.retain_graph,
    ],
    "bad-custom-gradient": [graphs.complete_backward],
}
