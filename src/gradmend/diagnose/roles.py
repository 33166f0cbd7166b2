"""The one table of what ops mean, under names that the frameworks share."""

import re
from functools import cache

from gradmend.diagnose.flow import Role

# Each op's usual name, and its other spellings once case, underscores and a version suffix are dropped.
_SPELLINGS = {
    "add": "radd iadd addn addany biasadd",
    "sub": "rsub isub subtract",
    "mul": "rmul imul multiply mulnonan",
    "div": "rdiv idiv truediv rtruediv itruediv divide truedivide realdiv divnonan",
    "neg": "negative",
    "matmul": "rmatmul mm bmm mv dot dotgeneral batchmatmul einsum linear addmm",
    "conv": "conv1d conv2d conv3d convgeneraldilated depthwiseconv2dnative conv2dbackpropinput",
    "sum": "reducesum",
    "concat": "cat concatenate stack pack hstack vstack",
    "unsqueeze": "expanddims broadcastindim",
    "square": "integerpow",
    "norm": "linalgnorm linalgvectornorm euclideannorm",
    "distance": "mseloss l1loss smoothl1loss huberloss squareddifference",
}
_ROLES = {
    Role.MOVE: """identity identityn snapshot ensureshape readvariableop view viewas reshape reshapeas flatten unflatten
        squeeze unsqueeze permute transpose t mt contiguous clone to cpu cuda float double half bfloat16 type typeas
        cast convertelementtype expand expandas broadcastto getitem slice detach data astensor stopgradient deviceput
        name shardingconstraint""",
    Role.ADD: "add sub",
    Role.SCALE: "mul div neg matmul conv",
    Role.REDUCE: "sum mean",
    Role.SATURATE: """relu relu6 hardtanh hardsigmoid clamp clampmin clampmax clip clipbyvalue maximum minimum sigmoid
        logistic tanh threshold where select selectn maskedfill softplus elu selu exp erf""",
    Role.SOFTMAX: "softmax",
    Role.FROM_LOGITS: "crossentropy logsoftmax softmaxcrossentropywithlogits sparsesoftmaxcrossentropywithlogits",
    Role.SINGULAR: """sqrt rsqrt cbrt log log2 log10 log1p pow rpow acos arccos asin arcsin acosh atanh atan2 reciprocal
        inv logit lgamma digamma xlogy norm svd linalgsvd eigh linalgeigh linalgeig selfadjointeig cholesky
        matrixinverse logmatrixdeterminant angle sqrtgrad rsqrtgrad cumprod""",
    Role.STATIONARY: "square abs distance l2loss",
}
_USUAL = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names.split()}


@cache
def usual_name(op: str) -> str:
    """`sub` for `__rsub__`, `Sub` and `subtract`."""
    name = re.sub(r"(?<=[a-z])V\d$|_", "", op).lower()
    return _USUAL.get(name, name)


def role(op: str) -> Role:
    return _ROLE_OF.get(usual_name(op), Role.OTHER)
