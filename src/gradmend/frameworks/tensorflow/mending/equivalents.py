"""no-gradient-op: the same function, built from ops that have gradients of every order."""

from collections.abc import Iterator

import libcst as cst

from gradmend.fix.repairs import finite_differences
from gradmend.fix.repairs.site import Patch, Site
from gradmend.fix.syntax import argument, callee
from gradmend.fix.syntax.nodes import last_name

_HSV_TO_RGB = '''
def hsv_to_rgb(images):
    """tf.image.hsv_to_rgb, from ops that have gradients."""
    hue, saturation, value = {tf}.split(images, 3, axis=-1)
    sector = (6 * hue + {tf}.constant([5, 3, 1], hue.dtype)) % 6
    return value * (1 - saturation * {tf}.clip_by_value({tf}.minimum(sector, 4 - sector), 0, 1))
'''
_RGB_TO_HSV = '''
def rgb_to_hsv(images):
    """tf.image.rgb_to_hsv, from ops that have gradients."""
    red, green, blue = {tf}.unstack(images, 3, axis=-1)
    value = {tf}.reduce_max(images, axis=-1)
    chroma = value - {tf}.reduce_min(images, axis=-1)
    turn = {tf}.where({tf}.equal(value, green), blue - red + 2 * chroma, red - green + 4 * chroma)
    turn = {tf}.where({tf}.equal(value, red), green - blue, turn)
    hue = {tf}.math.divide_no_nan(turn, 6 * chroma) % 1
    return {tf}.stack([hue, {tf}.math.divide_no_nan(chroma, value), value], axis=-1)
'''
_ADJUST_HUE = '''
def adjust_hue(image, delta):
    """tf.image.adjust_hue, from ops that have gradients."""
    red, green, blue = {tf}.split(image, 3, axis=-1)
    value = {tf}.reduce_max(image, axis=-1, keepdims=True)
    chroma = value - {tf}.reduce_min(image, axis=-1, keepdims=True)
    turn = {tf}.where({tf}.equal(value, green), blue - red + 2 * chroma, red - green + 4 * chroma)
    turn = {tf}.where({tf}.equal(value, red), green - blue, turn)
    sector = ({tf}.math.divide_no_nan(turn, chroma) + 6 * delta + {tf}.constant([5, 3, 1], value.dtype)) % 6
    return value - chroma * {tf}.clip_by_value({tf}.minimum(sector, 4 - sector), 0, 1)
'''
_ADJUST_SATURATION = '''
def adjust_saturation(image, saturation_factor):
    """tf.image.adjust_saturation, from ops that have gradients."""
    value = {tf}.reduce_max(image, axis=-1, keepdims=True)
    chroma = value - {tf}.reduce_min(image, axis=-1, keepdims=True)
    wanted = {tf}.clip_by_value(saturation_factor * {tf}.math.divide_no_nan(chroma, value), 0, 1)
    return value - (value - image) * {tf}.math.divide_no_nan(wanted * value, chroma)
'''
_ADJUST_CONTRAST = '''
def adjust_contrast(images, contrast_factor):
    """tf.image.adjust_contrast, from ops that have gradients."""
    mean = {tf}.reduce_mean(images, axis=[-3, -2], keepdims=True)
    return mean + (images - mean) * contrast_factor
'''
_RESIZE = '''
def resize_by_matrices(resize, images, size, *args, **kwargs):
    """`resize(images, size, ...)` as two matrix products, which have gradients of every order."""
    height, width = {tf}.shape(images)[-3], {tf}.shape(images)[-2]
    rows = resize({tf}.eye(height)[None, :, None, :], (size[0], 1), *args, **kwargs)[0, :, 0]
    columns = resize({tf}.eye(width)[None, None, :, :], (1, size[1]), *args, **kwargs)[0, 0]
    return {tf}.einsum("yh,...hwc,xw->...yxc", {tf}.cast(rows, images.dtype), images, {tf}.cast(columns, images.dtype))
'''
_SPARSE_TO_DENSE = '''
def sparse_to_dense(sparse_indices, output_shape, sparse_values):
    """tf.sparse_to_dense, from an op that has a gradient."""
    indices = {tf}.reshape(sparse_indices, [{tf}.size(sparse_values), -1])
    return {tf}.scatter_nd(indices, sparse_values, {tf}.cast(output_shape, indices.dtype))
'''
_UNIQUE = '''
def unique(x):
    """tf.unique, with the gradient of each value's first occurrence."""
    values, index = {tf}.unique({tf}.stop_gradient(x))
    first = {tf}.math.unsorted_segment_min({tf}.range({tf}.size(x)), index, {tf}.size(values))
    return {tf}.gather(x, first), index
'''
_TRUNCATE_MOD = '''
def truncatemod(x, y):
    """tf.truncatemod, from ops that have gradients."""
    return {tf}.sign(x) * ({tf}.abs(x) % {tf}.abs(y))
'''
_WEIGHTED_COUNT = '''
def bincount(arr, weights, minlength=0, maxlength=None):
    """tf.math.bincount with weights, from an op that has a gradient."""
    length = {tf}.maximum({tf}.reduce_max(arr) + 1, minlength)
    return {tf}.math.unsorted_segment_sum(weights, arr, length)[:maxlength]
'''
_SHUFFLE = '''
def shuffle(value, seed=None):
    """tf.random.shuffle, from an op that has a gradient."""
    return {tf}.gather(value, {tf}.random.shuffle({tf}.range({tf}.shape(value)[0]), seed))
'''
_BY_FINITE_DIFFERENCES = '''
def by_finite_differences(op):
    """`op`, with a gradient that is measured, at two calls for each input element."""

    @{gradmend}.opaque(gradient="finite-difference")
    def on_host(*args, **kwargs):
        with {tf}.init_scope():
            return {tf}.nest.map_structure({np}.asarray, op(*args, **kwargs))

    return on_host
'''
_SAME_ARGUMENTS = {
    "hsv_to_rgb": _HSV_TO_RGB,
    "rgb_to_hsv": _RGB_TO_HSV,
    "adjust_hue": _ADJUST_HUE,
    "adjust_saturation": _ADJUST_SATURATION,
    "adjust_contrast": _ADJUST_CONTRAST,
    "sparse_to_dense": _SPARSE_TO_DENSE,
    "unique": _UNIQUE,
    "truncatemod": _TRUNCATE_MOD,
    "bincount": _WEIGHTED_COUNT,
    "shuffle": _SHUFFLE,
}
_RANDOM = {
    "random_hue": (_ADJUST_HUE, "-{2:p}, {2}", ["max_delta"]),
    "random_saturation": (_ADJUST_SATURATION, "{2}, {3}", ["lower", "upper"]),
    "random_contrast": (_ADJUST_CONTRAST, "{2}, {3}", ["lower", "upper"]),
}
_RESIZES = ("resize", "resize_images", "resize_area", "resize_bilinear", "resize_bicubic", "resize_nearest_neighbor")


def equivalent_op(site: Site) -> Iterator[Patch]:
    document = site.document
    for call in site.nodes(cst.Call):
        edit, name = site.edit(), callee(call)
        if document.package(call) not in ("tensorflow", "keras"):
            continue
        if name in _SAME_ARGUMENTS:
            edit.replace(call.func, edit.helper(call, _SAME_ARGUMENTS[name]))
        elif name in _RANDOM:
            source, bounds, keywords = _RANDOM[name]
            given = [argument(call, place, keyword) or "None" for place, keyword in enumerate(["image", *keywords])]
            edit.replace(call, f"{{0}}({{1}}, {{tf}}.random.uniform([], {bounds}))", edit.helper(call, source), *given)
        elif name in _RESIZES:
            first = cst.Arg(call.func)
            edit.change(call, lambda old, first=first: old.with_changes(args=[first, *old.args]))  # type: ignore[misc]
            edit.replace(call.func, edit.helper(call, _RESIZE))
        else:
            continue
        yield Patch(edit, f"build {last_name(call.func)} from ops that have gradients")


def measured_op(site: Site) -> Iterator[Patch]:
    """For an op with no known equivalent."""
    document = site.document
    for call in [call for call in site.nodes(cst.Call) if document.package(call) == "tensorflow"][:1]:
        edit = site.edit()
        edit.replace(call.func, "{0}({1})", edit.helper(call, _BY_FINITE_DIFFERENCES), call.func)
        yield finite_differences.patch(edit, [document.code(call.func)])
