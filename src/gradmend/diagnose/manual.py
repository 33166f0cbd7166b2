"""The text of `gradmend explain` and of docs/causes.md. `python -m gradmend.diagnose.manual` prints that page."""

from gradmend.diagnose import causes
from gradmend.diagnose.causes._cause import Cause

_INTRODUCTION = """\
# Why a model does not learn

Each finding names one of these causes. `gradmend explain CAUSE` prints the same text. This page is generated from
`src/gradmend/diagnose/causes/` by `python -m gradmend.diagnose.manual`, and the tests run every example.
"""

_KAPPA = """\
## Moving from `tf.contrib` and TensorFlow Addons' kappa

`tf.contrib` went with TensorFlow 2, and TensorFlow Addons does not work on Keras 3. Their kappa metrics count hard
predictions, so using one as a loss is a `discrete-op` cut. Train on the loss, and report the metric:

| Before | Now |
|---|---|
| `tf.contrib.metrics.cohen_kappa(labels, predictions, 5)` | `gradmend.metrics.CohenKappa(5, ...)` |
| `tfa.metrics.CohenKappa(num_classes=5)` | `gradmend.metrics.CohenKappa(5, ...)` |
| `tfa.losses.WeightedKappaLoss(num_classes=5)` | `gradmend.losses.CohenKappa(5, ...)` |

For labels such as `[1, 1, 1, 0, 0]`, pass `encoding="cumulative"` to both. Check the weighting too: the old metrics
were unweighted by default.

```text
AttributeError: module 'tensorflow' has no attribute 'contrib'
```
"""


def overview() -> str:
    rows = "".join(f"| `{name}` | {causes.named(name).summary} |\n" for name in causes.names())
    return f"| Cause | The model does not learn because |\n|---|---|\n{rows}"


def section(cause: Cause) -> str:
    errors = "".join(f"{error}\n" for error in cause.errors)
    parts = [
        f"## {cause.name}\n",
        f"The model does not learn because {cause.summary}.\n",
        f"{cause.explanation}\n",
        *([f"You may have seen:\n\n```text\n{errors}```\n"] if errors else []),
        f"Broken:\n\n```python\n{cause.broken}```\n",
        f"Mended:\n\n```python\n{cause.mended}```\n",
    ]
    return "\n".join(parts)


def page() -> str:
    return "\n".join([_INTRODUCTION, overview(), *(section(causes.named(name)) for name in causes.names()), _KAPPA])


if __name__ == "__main__":
    print(page(), end="")
