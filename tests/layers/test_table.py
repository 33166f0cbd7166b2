import keras
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from gradmend import layers
from gradmend.compiler.backend import backend_for
from gradmend.layers import _table_products
from gradmend.layers._low_rank import integer_factors
from gradmend.layers._table_kernel import TableSums
from tests.layers.backend import assert_all_close, k, value_and_gradients
from tests.layers.multipliers import BYTES, SIGNED, full_rank_table, low_rank_table, quantised, table_matmul
from tests.layers.test_layers import UPSTREAM, W, X, dense

EXACT = np.outer(BYTES, BYTES)


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize(
    ("make", "on_host"), [(full_rank_table, True), (low_rank_table, False), (full_rank_table, False)]
)
def test_it_equals_an_integer_emulation_with_the_gradient_of_a_true_product(make, on_host, signed, monkeypatch):
    monkeypatch.setattr(type(backend_for(k.name)), "on_accelerator", lambda *_: not on_host)
    table = make(SIGNED if signed else BYTES)
    value = table_matmul(table, quantised(X, signed), quantised(W, signed))
    results = value_and_gradients(dense(multiply=layers.LookupTable(table, signed=signed)), X, UPSTREAM)
    assert_all_close(results, [value, UPSTREAM @ W.T, X.T @ UPSTREAM], 1e-6)


@pytest.mark.parametrize("sizes", [(3, 5, 7), (33, 9, 17), (17, 1, 40), (0, 3, 2), (2, 70_000, 1)])
def test_the_kernel_sums_exactly(sizes):
    rng = np.random.default_rng(0)
    table = np.where(rng.random((256, 256)) < 0.95, 32767, rng.integers(-32768, 32768, (256, 256)))
    a, b = rng.integers(256, size=sizes[:2], dtype=np.uint8), rng.integers(256, size=sizes[1:], dtype=np.uint8)
    assert np.array_equal(TableSums(table)(a, b), table[a[:, :, None], b].sum(1))


@pytest.mark.parametrize("rows", [5, 70])
def test_threads_share_the_terms_or_the_rows(rows, monkeypatch):
    for name, value in (("thread_count", lambda: 3), ("_LOOKUPS_PER_THREAD", 1), ("_BLOCK_ROWS", 16)):
        monkeypatch.setattr(_table_products, name, value)
    table, x = full_rank_table(BYTES), np.float32(np.random.default_rng(0).normal(size=(rows, 4)))
    value = k.numpy(dense(multiply=layers.LookupTable(table, signed=False))(x))
    assert_all_close([value], [table_matmul(table, quantised(x, False), quantised(W, False))], 1e-6)


@pytest.mark.parametrize("make", [low_rank_table, full_rank_table])
def test_under_jit_compile(make):
    table = make(BYTES)
    model = keras.Sequential([keras.Input((4,)), dense(multiply=layers.LookupTable(table, signed=False))])
    model.compile(jit_compile=k.name != "torch")
    expected = table_matmul(table, quantised(X, False), quantised(W, False))
    assert_all_close([model.predict_on_batch(X)], [expected], 1e-6)


def test_padding_passes_through_the_table():
    table, images = low_rank_table(BYTES), np.float32(np.random.default_rng(0).normal(size=(2, 4, 5, 2)))
    layer = layers.Conv2D(3, 3, padding="same", multiply=layers.LookupTable(table, signed=False))
    value = k.numpy(layer(images))
    windows = sliding_window_view(np.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (1, 2))
    patches, kernel = np.moveaxis(windows, 3, 5).reshape(-1, 18), layer.get_weights()[0].reshape(18, 3)
    expected = table_matmul(table, quantised(patches, False), quantised(kernel, False))
    assert_all_close([value.reshape(-1, 3)], [expected], 1e-6)


def test_a_fixed_range_makes_samples_independent():
    table = low_rank_table(BYTES)
    layer = dense(multiply=layers.LookupTable(table, signed=False, input_range=(-1, 2)))
    expected = table_matmul(table, quantised(X, False, (-1, 2)), quantised(W, False))
    assert_all_close([k.numpy(layer(X)), k.numpy(layer(X[:1]))], [expected, expected[:1]], 1e-6)


def test_zeros_stay_finite_and_nan_stays_nan():
    layer = dense(multiply=layers.LookupTable(EXACT, signed=False))
    assert not k.numpy(layer(0 * X)).any()
    assert np.isnan(k.numpy(layer(np.where(X > 1, np.float32("nan"), X)))[(X > 1).any(1)]).all()


def test_a_rule_replaces_the_tables_gradient():
    layer = dense(multiply=layers.LookupTable(EXACT, signed=False), backward=lambda x, w: (2 * w, 3 * x))
    assert_all_close(value_and_gradients(layer, X, UPSTREAM)[1:], [2 * UPSTREAM @ W.T, 3 * X.T @ UPSTREAM])


@pytest.mark.parametrize("signed", [False, True])
def test_files_hold_the_same_table(tmp_path, signed):
    table = low_rank_table(SIGNED if signed else BYTES)
    table.astype("<i2" if signed else "<u2").tofile(tmp_path / "table.bin")
    np.save(tmp_path / "table.npy", table.ravel())
    config = layers.LookupTable(table, signed=signed).get_config()
    for source in (tmp_path / "table.bin", str(tmp_path / "table.npy")):
        assert layers.LookupTable(source, signed=signed).get_config() == config
    assert layers.LookupTable.from_config(config).get_config() == config


def test_factors_are_exact_and_no_more_than_the_rank():
    bits = (BYTES[:, None] >> np.arange(8)) & 1
    places = np.add.outer(np.arange(8), np.arange(8))
    for errors in (bits @ ((places < 8) << places) @ bits.T, EXACT % 16, low_rank_table(BYTES) - EXACT, 0 * EXACT):
        left, right = integer_factors(errors, 12)
        assert (left @ right.T == errors).all()
        assert left.shape[1] == np.linalg.matrix_rank(errors)
    assert integer_factors(full_rank_table(BYTES), 12) is None


@pytest.mark.parametrize(
    ("table", "signed", "message"),
    [
        (EXACT[:255], False, r"256 x 256 entries.*\(255, 256\)"),
        (EXACT / 1, False, "holds float64"),
        (EXACT, True, "run from -32768 to 32767"),
        (np.outer(SIGNED, SIGNED), False, "run from 0 to 65535"),
        (np.outer(SIGNED, SIGNED).astype(np.uint16), False, "when read with signed=True"),
        (EXACT.astype(np.int16), True, "when read with signed=False"),
        (np.outer(BYTES - 128, BYTES - 128), True, "runs from -128 to 127"),
        (EXACT, "yes", "True or False"),
        ("table.csv", False, "ends in .npy or .bin"),
    ],
)
def test_a_wrong_table_is_refused_with_the_reason(table, signed, message):
    with pytest.raises((ValueError, TypeError), match=message):
        layers.LookupTable(table, signed=signed)


def test_a_wrong_file_is_refused_with_the_reason(tmp_path):
    for name, message in (("short.bin", "131,072 bytes.*has 10"), ("text.npy", "not a .npy file")):
        (tmp_path / name).write_text("0123456789")
        with pytest.raises(ValueError, match=message):
            layers.LookupTable(tmp_path / name, signed=False)
