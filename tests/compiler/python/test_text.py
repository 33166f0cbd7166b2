"""A differentiated number that comes back from text or a file is an error, and one that is only logged is not."""

import ast
import csv
import inspect
import io
import json
import logging
import pickle
import re
import tempfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest

import gradmend
from gradmend.compiler.errors import NotDifferentiableError
from tests.compiler.python.helper import check, value_and_gradient
from tests.frameworks.drivers import imported

X = np.array([0.5, 0.25, 0.7])


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def through_lines(x):
    with open("numbers", "w") as file:
        for value in x:
            print(value, file=file)
    with open("numbers") as file:
        return np.array([float(line) for line in file]) * x


def through_a_saved_array(x):
    np.save("numbers", x)
    return np.load("numbers.npy") * x


def through_a_table(x):
    stream = io.StringIO()
    csv.writer(stream).writerow(x)
    stream.seek(0)
    return np.array([[float(cell) for cell in row] for row in csv.reader(stream)]) * x


def through_a_temporary_file(x):
    with tempfile.NamedTemporaryFile("w", dir=".") as file:
        file.write(f"{x[0]}\n")
        file.flush()
        return np.loadtxt(file.name) * x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: float(str(x[0])) * x,
        lambda x: float(f"{x[0]:.3f}") * x,
        lambda x: float(" " + f"{x[0]:.3f}e0".lower()) * x,
        lambda x: float("%.3f" % x[0]) * x,  # noqa: UP031
        lambda x: float("{:.3f} ".format(x[0])) * x,  # noqa: UP032
        lambda x: complex(str(x[0] + 1j * x[1])).imag * x,
        lambda x: eval(repr(x[0])) * x,
        lambda x: np.array(ast.literal_eval(str(x.tolist()))) * x,
        lambda x: json.loads(f'{{"a": {x[0]}}}')["a"] * x,
        lambda x: np.array([str(value) for value in x], dtype=float) * x,
        lambda x: np.array([str(value) for value in x]).astype(float) * x,
        lambda x: np.fromstring(np.array2string(x).strip("[]"), sep=" ") * x,
        lambda x: np.array(list(map(float, ",".join(map(str, x)).split(",")))) * x,
        lambda x: np.loadtxt(io.BytesIO(str(x[0]).encode())) * x,
        lambda x: float(Decimal(str(x[0])).quantize(Decimal("0.01"))) * x,
        lambda x: float(re.search(r"[\d.]+", f"{[x[0].item()]}")[0]) * x,
        through_lines,
        through_a_saved_array,
        through_a_table,
        through_a_temporary_file,
    ],
)
def test_a_parsed_number_is_an_error_that_names_the_line(function):
    with pytest.raises(NotDifferentiableError) as caught:
        value_and_gradient(function, X)
    lines, first = inspect.getsourcelines(function)
    assert any(f"{__file__}:{line}:" in str(caught.value) for line in range(first, first + len(lines)))


def test_logging_is_no_error_whatever_else_is_parsed():
    history = []

    def eval(label):
        return label

    def chatty(x):
        message = f"{x[0]:.{1}f}"
        assert type(message) is str
        logging.getLogger("chatty").info("loss " + message)
        history.extend([message, float(message), np.array([eval(message)])])
        (Path() / f"{message}.txt").write_text(str(x))
        with open("log", "a") as file:
            file.write(json.dumps({"loss": float(x[0])}) + "\n")
            json.dump(x.tolist(), file)
        np.savetxt("table", x)
        np.savetxt("table", [1.0, 2.0, 3.0])
        return x * x * float("0.5") * np.loadtxt("table") * {"0.5": 2.0}[message]

    check(chatty, X)
    assert [type(item) for item in history[:3]] == [str, float, np.ndarray]
    assert pickle.loads(pickle.dumps(history[:2])) == ["0.5", 0.5]


def test_parsed_labels_spoil_only_their_own_gradient():
    torch = imported("torch")

    @gradmend.differentiable
    def loss(labels, x):
        print(f"{x}", file=io.StringIO())
        return np.sum(float(f"{labels[0]:.1f}") * x)

    x = torch.tensor(X, requires_grad=True)
    loss(torch.tensor(X), x).backward()
    np.testing.assert_allclose(x.grad, 0.5)
    with pytest.raises(NotDifferentiableError, match="read back"):
        loss(x, torch.tensor(X)).backward()
