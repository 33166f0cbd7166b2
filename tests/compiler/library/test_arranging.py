from gradmend.compiler.ir.graph import ops_in
from gradmend.compiler.ir.sizes import values_in
from tests.compiler.library.harness import cases, check

AXES = [0, 1, -1]


@cases(
    """
    np.array([v[0], 1, v[2]]), np.array([[c, 0], [1, c]]), np.asarray([v, w]), np.array(v, ndmin=2), v.astype(int)
    np.full((2, 3), c), np.full_like(m, c), np.zeros_like(m) + np.ones(m.shape), np.eye(len(m)) @ m
    np.linspace(c, 3, 5), np.linspace(k, 2, 4, endpoint=False), np.logspace(c, 1, 3), np.geomspace(c, 9, 4)
    np.arange(len(v)) * v, np.arange(c, 4.0), np.tri(len(m), 5) * m, np.identity(4) * s, np.indices(m.shape) * m
    t.reshape(-1, 5), t.reshape(len(t), -1), t.ravel("F"), t.flatten(), np.reshape(m, (5, 4), order="F")
    t.T, t.transpose(1, 0, 2), t.swapaxes(0, 2), np.moveaxis(t, 0, -1), np.rollaxis(t, 2), t.mT
    np.expand_dims(m, {axis}), np.squeeze(m[:, None]), np.atleast_2d(v), np.atleast_3d(m), np.atleast_1d(c)
    np.flip(t, {axis}), np.roll(t, 2, {axis}), np.repeat(t, 2, {axis}), np.stack([m, n], {axis})
    np.concatenate([m, n], {axis}), np.append(m, n, {axis}), np.array_split(t, 2, {axis}), np.unstack(t, axis={axis})
    np.roll(m, -3), np.roll(m, (1, 2), (0, 1)), np.repeat(k, [2, 0, 1]), np.tile(m, (2, 1, 2)), np.resize(v, (4, 4))
    np.rot90(m), np.rot90(t, 3, (1, 2)), np.fliplr(m), np.flipud(m), np.split(v, 3), np.hsplit(m, [1, 3])
    np.vstack([v, w]), np.hstack([m, s]), np.dstack([m, n]), np.column_stack([q, m]), np.block([[s, m], [s, n]])
    np.meshgrid(v, k), np.meshgrid(v, k, q, indexing="ij"), np.broadcast_to(v, (2, 6)), np.broadcast_arrays(m, c)
    np.mgrid[0:2, 1:7:2] * c, np.ogrid[c : c + 1 : 3j, :2][0], np.mgrid[0:c:4j]
    ~np.ogrid[c : c + 1 : 3j, :2][1]
    np.r_[v, 0, c, 1:4], np.c_[v, w], np.r_[0:1:3j] * c
    np.diag(v), np.diag(k, {axis}), np.diag(m, {axis}), np.trace(m, {axis}), np.tril(t, {axis}), np.triu(m, {axis})
    np.diagonal(t, 1, 2, 1), np.diagflat(s[:2, :2]), m[np.triu_indices_from(m, 1)], s[np.diag_indices_from(s)]
    s[np.triu_indices(len(s), {axis})], s[np.tril_indices(len(s), {axis})], m[np.tril_indices_from(m)]
    np.fill_diagonal(m, c); np.fill_diagonal(s, q); m, s
    sliding_window_view(v, 3), sliding_window_view(img, (2, 3)), sliding_window_view(t, 2, axis={axis})
    as_strided(v, (4, 3), (v.strides[0], v.strides[0]))
    np.pad(m, {width}, "{mode}")
    np.pad(m, 1, constant_values=c), np.pad(v, (1, 2), constant_values=(3, c)), np.pad(i, 1)
    np.pad(m, {0: 1} if np.__version__ >= "2.4" else 1)
    np.pad(v, 2, "reflect", reflect_type="odd"), np.pad(v, 2, "linear_ramp", end_values=(1, 2))
    np.pad(m, 2, "mean", stat_length=2), np.pad(v, 2, "symmetric", reflect_type="odd")
    """,
    axis=AXES,
    width=[2, (0, 7), ((1, 0), (2, 3))],
    mode=["constant", "edge", "reflect", "symmetric", "wrap", "linear_ramp", "maximum", "mean", "median"],
)
def test_shapes(case):
    check(case)


@cases(
    """
    t[{key}]
    t[{key}] = c; t
    t[{key}] *= t[{key}]; t
    np.take(t, [0, 2, -1], {axis}), np.take(v, j, mode="wrap"), v.take(j, mode="clip")
    np.take_along_axis(t, t.argsort({axis}), {axis}), np.delete(t, 1, {axis}), np.delete(t, [0, 2], {axis})
    np.put_along_axis(m, m.argmax({axis}, keepdims=True), c, {axis}); m
    np.insert(m, 1, c, {axis}), np.insert(s, 2, q, {axis}), np.insert(s, [0, 3], c, {axis}), np.insert(v, -1, k)
    np.put(m, [0, 7], k[:2]); np.putmask(v, v > 0, w); np.copyto(p, r, where=r > 0.5); m, v, p
    np.where(m > 0, m, n[0]), np.select([v > 0.5, v > 0], [w, p], c), np.choose(i % 3, [v, w, c])
    m.flat[3], m.flat[2:9], np.unravel_index(m.argmax(), m.shape), np.ravel_multi_index((i, i), (6, 7))
    m.flat[::3] = c; m[np.ix_([0, 2], lab)], np.isin(i, [2, 4]), np.delete(v, i[0]), np.delete(v, slice(1, 3))
    row = m[1]; row[2:] *= c; m.T[0] += q; m
    !m.reshape(-1)[3] = c; m
    !wide = np.broadcast_to(v, (2, 6)); v[0] = c; wide
    !diagonal = np.diagonal(s); s[1] = c; diagonal
    np.sort(t, {axis}), np.argsort(t, {axis}), np.sort(m, None), np.partition(t, 1, {axis}).take(1, {axis})
    m.sort(); m, np.lexsort((v, i)), np.sort(v[np.argpartition(v, 2)[:2]])
    np.searchsorted(np.sort(sig), m), np.searchsorted(np.sort(i), i, "right"), np.digitize(v, [1, 0, -1])
    np.searchsorted(v, k, sorter=np.argsort(v)), np.digitize(m, np.linspace(-1, 1, 40), right=True)
    np.unique(np.concatenate([v, v]), True, True, True), np.unique(np.floor(m), return_inverse=True)
    np.setdiff1d(i, lab), np.intersect1d(i, lab), np.union1d(v, w), np.unique(i[i > 9], return_counts=True)
    np.repeat(v, i), np.delete(v, lab), np.delete(m, q > 0, 0)
    np.logaddexp(np.where(v > 0, np.inf, v), np.where(w > 0, np.nan, w)), np.unique(np.where(m > 0, np.nan, m))
    np.unique(np.sign(m[:, :2]), True, True, True, 0), np.unique(m, axis=1)
    !np.unique(t, axis=0)
    !np.trim_zeros(np.pad(v, 2))
    """,
    axis=AXES,
    key=[
        "1, ::-2",
        "..., None, 1:4",
        "[0, 2], :, [1, 3]",
        ":, [[0], [3]], [1, 2]",
        "1, :, [4, 0]",
        "np.array([True, False, True])",
        "lab[1], -1, lab[2]",
    ],
)
def test_indexing_and_sorting(case):
    check(case)


@cases(
    """
    m[m > 0] = c; m
    m[m > 0], m[q > 0], m[:, n[0] > 0], t[:, m > 0], np.nonzero(m > 0), np.where(v > 0), np.flatnonzero(m > 0)
    np.argwhere(m > 0), np.compress(q > 0, m, 0), np.extract(m > 0, n)
    np.sort(v[v > 0]), v[v > 0][:, None] - v[v > 0], v[v > 0] + np.arange((v > 0).sum()), v[v > 0][1:].sum()
    np.place(v, v > 0, k); v
    """
)
def test_masks(case):
    check(case)


@cases(
    """
    m[m > 0] = np.log(m[m > 0]) + n[m > 0]; m
    m[q > 0] *= n[0]; t[:, m > 0] -= 1; m, t
    m[m > n].sum(), m[m > n].mean(), m[m > n].max(), m[m > n].std(), len(v[v > 0]), m[q > 0].mean(0), v[i > 1].prod()
    keep = q > 0; ((m[keep] - m[keep].mean(0)) ** 2).sum(1).min(), m[keep].T @ n[keep], (m[keep] @ n[0]).sum()
    np.add.at(v, np.nonzero(w > 0), np.sqrt(w[w > 0])); v, w[i[v > 0]].sum(), i[v > 0].min(), m[np.where(m > 0)].sum()
    v[v > 9].sum(), (v[v > 9] > 0).all(), m[q > 0][:, 1].sum(), (m[q > 0] * q[q > 0][:, None]).sum(0)
    """
)
def test_code_on_a_selection_compiles_to_fixed_sizes(case):
    graph = check(case)
    sizes = {value for op in ops_in(graph.body) for out in op.results for dim in out.shape for value in values_in(dim)}
    assert sizes <= set(graph.sizes)
