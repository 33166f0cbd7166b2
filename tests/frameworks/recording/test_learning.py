"""Why a PyTorch model does not learn, and the healthy code that looks alike. The scripts run in this process."""

import sys
from pathlib import Path

import pytest
import torch

from gradmend.diagnose import causes, runner, text
from tests.diagnose.forking import MARK, Result, mistake, sections

CASES = Path(__file__).parents[2] / "cases" / "torch"
SCRIPTS = sections(CASES / "learning.txt") | sections(CASES / "training.txt")
PRELUDE = SCRIPTS["broadcast_criterion"].partition("criterion =")[0]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    numbers, threads = iter(range(100)), torch.get_num_threads()
    torch.set_num_threads(1)  # on tensors this small, more only spin

    def run_script(script, **options):
        path = tmp_path / f"train{next(numbers)}.py"
        path.write_text(MARK.sub("", script))
        return runner.run(str(path), echo=False, **options)

    yield run_script
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", SCRIPTS)
def test_script(run, name):
    outcome = run(SCRIPTS[name])
    result = Result(outcome.exit_status, "", "", outcome.report.to_json())
    assert mistake(SCRIPTS[name], result) is None, repr(outcome.report)
    assert len(outcome.report.findings) <= 1 or "another_model" in name


@pytest.mark.parametrize("name", [name for name in causes.names() if "torch" in causes.named(name).broken])
def test_each_cause_has_a_broken_and_a_mended_example(run, name):
    assert [finding.cause for finding in run(causes.named(name).broken).report.findings] == [name]
    assert run(causes.named(name).mended).exit_status == 0


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("overwritten_critic_steps_before_the_actor", {"kind": "step"}),
        ("stale_hidden_state_across_batches", {"kind": "carried"}),
        ("stale_features_computed_once", {"kind": "hoisted"}),
        ("stale_fakes_not_detached", {"kind": "undetached"}),
        ("not_updated_half_precision", {"kind": "precision", "dtype": "bfloat16"}),
        ("exploding_slowly", {"rate": 0.9}),
        ("broadcast_squeezed_prediction", {"column": "left", "trained": "row"}),
        ("rule_wrong_sign", {"kind": "factor", "factor": pytest.approx(-1)}),
        ("partial_penalty_through_data", {"partial": "term"}),
    ],
)
def test_a_finding_has_the_facts_for_its_repair(run, name, facts):
    [finding] = run(SCRIPTS[name]).report.findings
    assert {key: finding.facts[key] for key in facts} == facts


def test_an_all_clear_says_what_was_checked(run):
    report = run(SCRIPTS["healthy_rule_is_the_loss"] + "train(weights(net), error, 10)").report
    assert text.what_was_checked(report) == "4 gradients over 10 steps, that the weights move, and 1 hand-written rule"
    assert [step for step, _ in report.losses] == [1, 2, 3, 4]
    assert all(0 < size < 1 for box in report.boxes if box.variables for _, size in box.updates)


@pytest.mark.parametrize(
    "script",
    [
        "torch.func.grad(lambda w: (x @ w).round().sum())(torch.ones(4))",
        "steps = iter(range(140))\ntrain(weights(net), lambda: error() * (1 if next(steps) < 139 else np.nan), 140)",
        "optimizer = SGD(net.parameters())\noptimizer.step()",
        "for p in net.parameters():\n    p.register_hook(torch.zeros_like)\ntrain(weights(net), error, 10)",
    ],
)
def test_what_was_seen_and_not_judged_is_no_all_clear(run, script):
    outcome = run(PRELUDE + script)
    assert (outcome.exit_status, outcome.report.findings) == (runner.INCOMPLETE, [])


def test_checking_a_rule_leaves_the_weights_bit_identical(run):
    script = SCRIPTS["rule_swish_lacks_a_term"].replace("net[0](x)", "F.dropout(net[0](x))")
    plain = {}
    exec(MARK.sub("", script), plain)
    assert run(script).report.rules == 1
    pairs = zip(plain["net"].parameters(), sys.modules["__main__"].net.parameters(), strict=True)
    assert all(unwatched.equal(watched) for unwatched, watched in pairs)


def test_a_warning_of_pytorch_names_the_line_of_the_script(run):
    with pytest.warns(UserWarning, match="copy construct|target size") as caught:
        run(PRELUDE + "torch.tensor(x)\nF.mse_loss(y, flat)")
    last = PRELUDE.count("\n") + 2
    assert [(Path(each.filename).name, each.lineno) for each in caught] == [
        ("train0.py", last - 1),
        ("train0.py", last),
    ]
