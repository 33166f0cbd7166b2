"""From a script to a proved patch, with every run that the command makes."""

import pytest

from gradmend.fix.trials.runner import Worker
from tests.fix.toolkit import CASES, added, mend, write

WARM_UP = {
    "tensorflow": "tensorflow/core_kappa_loss.py",
    "torch": "torch/loop_coordinate_bins.py",
    "jax": "jax/grad_numpy_in_simulator.py",
}
EXACT = {
    "tensorflow/core_custom_gradient": "return None, tf.matmul(matrix, upstream, transpose_a=True)",
    "tensorflow/core_loop_dense": "@gradmend.differentiable",
    "tensorflow/core_unrolled_conv": "@gradmend.differentiable",
    "tensorflow/fit_margin_scaling_layer": "def backward(upstream, variables=None):",
    "tensorflow/tape_memory_recommender": "self.slots.assign(new_slots)",
    "tensorflow/tape_per_output_sensitivity": "with tape:",
    "tensorflow/tape_quantum_well_pinn": "outer.watch(x)",
    "tensorflow/tape_recolour_photo": "rendered = hsv_to_rgb(channels)",
    "tensorflow/tape_v1_profit_slopes": 'price = tf.Variable(12.0, name="price")',
    "torch/loop_generator_reuses_detached": "fake = generator(torch.randn(16, 2))",
    "torch/loop_layers_in_plain_list": "self.hidden = nn.ModuleList([nn.Linear(4, 4) for _ in range(depth)])",
    "torch/loop_policy_item_rewards": "loss = total / 6",
    "jax/grad_numpy_in_simulator": "lift = speed * jnp.sin(angle)",
}
APPROXIMATE = {
    "tensorflow/core_kappa_loss": 'gradmend.losses.CohenKappa(5, encoding="cumulative")',
    "tensorflow/tape_v1_stroke_mask": "gradmend.surrogates.floor(ink + 0.5)",
    "torch/loop_dice_with_pasted_flag": "gradmend.surrogates.threshold(torch.sigmoid(logits), 0.5)",
    "torch/loop_rounding_function_backward": "return upstream.clone(), None",
}


QUICK = {
    "tensorflow/core_custom_gradient",
    "tensorflow/tape_per_output_sensitivity",
    "tensorflow/tape_v1_stroke_mask",
}


def mostly_slow(cases):
    return [pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in cases]


@pytest.fixture(scope="module")
def workers():
    first, second, third = (Worker(CASES / script) for script in WARM_UP.values())
    with first, second, third:
        yield dict(zip(WARM_UP, (first, second, third), strict=True))


def mend_case(workers, folder, case, approximate=False):
    script = write(folder, (CASES / f"{case}.py").read_text())
    return script, mend(workers[case.partition("/")[0]], script, approximate)


@pytest.mark.parametrize("case", mostly_slow(EXACT))
def test_exact(workers, tmp_path, case):
    script, outcome = mend_case(workers, tmp_path, case)
    assert EXACT[case] in added(script, outcome)
    assert any("agrees with finite differences" in line or "weights move" in line for line in outcome.mended.evidence)


@pytest.mark.parametrize("case", mostly_slow(APPROXIMATE))
def test_approximate(workers, tmp_path, case):
    script, outcome = mend_case(workers, tmp_path, case, approximate=True)
    assert APPROXIMATE[case] in "\n".join(added(script, outcome))
    assert not outcome.mended.repairs[-1].patch.exact


def test_an_approximate_repair_has_to_be_asked_for(workers, tmp_path):
    _, outcome = mend_case(workers, tmp_path, "tensorflow/tape_v1_stroke_mask")
    assert outcome.mended is None and outcome.withheld


@pytest.mark.slow
@pytest.mark.parametrize("case", ["fit_engine_noise_transformer", "tape_v1_integrated_attribution"])
def test_unknown_intent_is_left_to_the_user(workers, tmp_path, case):
    _, outcome = mend_case(workers, tmp_path, f"tensorflow/{case}", approximate=True)
    assert outcome.original.findings and outcome.mended is None and not outcome.rejected


def test_one_cut_uncovers_the_next_in_an_imported_module(workers, tmp_path):
    helpers = write(tmp_path, "def energy(v):\n    return float(v[0] * v[1])\n", "helpers.py")
    script = write(
        tmp_path,
        """
        import tensorflow as tf
        from helpers import energy

        w = tf.Variable(tf.random.uniform([2]) + 1)
        with tf.GradientTape() as tape:
            loss = tf.Variable(energy(w)) * 2
        print(tape.gradient(loss, w))
        """,
    )
    outcome = mend(workers["tensorflow"], script)
    assert added(script, outcome) == ["loss = energy(w) * 2"]
    assert added(helpers, outcome) == ["return v[0] * v[1]"]


@pytest.mark.slow
def test_a_rule_with_a_wrong_formula_is_not_completed(workers, tmp_path):
    text = (CASES / "tensorflow/core_custom_gradient.py").read_text().replace(", transpose_a=True", "")
    outcome = mend(workers["tensorflow"], write(tmp_path, text), approximate=True)
    assert outcome.mended is None
    assert any("finite differences give" in why for _, why in outcome.rejected)
