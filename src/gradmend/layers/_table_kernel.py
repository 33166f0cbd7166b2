"""Sums of table entries on the CPU, sixteen lookups to a load.

A processor's gather fetches about one entry a cycle. So for each term, the table rows of sixteen operands of one side
are transposed into a slab, where the sixteen products with any operand of the other side lie together.
"""

import ctypes
import threading
from functools import cache
from typing import Any

import numpy as np

from gradmend.compiler.backends.cpu.llvm import machine

_LANES = 16
# The slabs of this many terms stay in the first cache.
_CHUNK = 4
# No more terms than this can overflow 32 bits.
_MOST_TERMS = 1 << 16
# The table's last row holds zeros, for the lanes and terms that only fill up a block.
_FILLER = 256
# Two threads that compiled at once would each run code of which the cache keeps only one copy alive.
_compiling = threading.Lock()

_SOURCE = """
define internal void @transpose(ptr noalias %table, ptr noalias %codes, ptr noalias %slab) {{
start:
{rows}
  br label %tile
tile:
  %column = phi i64 [0, %start], [%next, %tile]
  %corner = getelementptr <16 x i16>, ptr %slab, i64 %column
{tile}
  %next = add i64 %column, 8
  %more = icmp ult i64 %next, 256
  br i1 %more, label %tile, label %end
end:
  ret void
}}

define internal void @add_block(ptr noalias %table, ptr noalias %lanes, ptr noalias %others, ptr noalias %sums,
                      i64 %chunks, i64 %count) {attributes} {{
start:
  %slabs = alloca [{chunk} x [256 x <16 x i16>]], align 64
  br label %prepare
prepare:
  %chunk = phi i64 [0, %start], [%next_chunk, %advance]
  %own_lanes = getelementptr [{chunk} x [16 x i16]], ptr %lanes, i64 %chunk
  %offset = mul i64 %chunk, %count
  %own_others = getelementptr [{chunk} x i8], ptr %others, i64 %offset
{slabs}
  br label %add
add:
  %other = phi i64 [0, %prepare], [%next_other, %add]
  %place = getelementptr <16 x i32>, ptr %sums, i64 %other
  %sum0 = load <16 x i32>, ptr %place, align 4
{additions}
  store <16 x i32> %sum{chunk}, ptr %place, align 4
  %next_other = add i64 %other, 1
  %more_others = icmp ult i64 %next_other, %count
  br i1 %more_others, label %add, label %advance
advance:
  %next_chunk = add i64 %chunk, 1
  %more_chunks = icmp ult i64 %next_chunk, %chunks
  br i1 %more_chunks, label %prepare, label %end
end:
  ret void
}}

define i32 @add_blocks(ptr %table, ptr %lanes, ptr %others, ptr %sums, i64 %blocks, i64 %chunks, i64 %count)
    {attributes} {{
start:
  br label %each
each:
  %block = phi i64 [0, %start], [%next, %each]
  %first_chunk = mul i64 %block, %chunks
  %own_lanes = getelementptr [{chunk} x [16 x i16]], ptr %lanes, i64 %first_chunk
  %first_sum = mul i64 %block, %count
  %own_sums = getelementptr <16 x i32>, ptr %sums, i64 %first_sum
  call void @add_block(ptr %table, ptr %own_lanes, ptr %others, ptr %own_sums, i64 %chunks, i64 %count)
  %next = add i64 %block, 1
  %more = icmp ult i64 %next, %blocks
  br i1 %more, label %each, label %end
end:
  ret i32 0
}}
"""
_ROW = """
  %code_at{n} = getelementptr i16, ptr %codes, i64 {n}
  %code{n} = load i16, ptr %code_at{n}
  %row{n} = getelementptr [256 x i16], ptr %table, i16 %code{n}"""
_PIECE = """
  %piece_at{n} = getelementptr i16, ptr %row{n}, i64 %column
  %piece{n} = load <8 x i16>, ptr %piece_at{n}, align 2"""
_STORE = """
  %line_at{n} = getelementptr <16 x i16>, ptr %corner, i64 {n}
  store <16 x i16> %round3_{n}, ptr %line_at{n}, align 32"""
_SLAB = """
  %slab{n} = getelementptr [256 x <16 x i16>], ptr %slabs, i64 {n}
  %codes{n} = getelementptr [16 x i16], ptr %own_lanes, i64 {n}
  call void @transpose(ptr %table, ptr %codes{n}, ptr %slab{n})"""
_ADDITION = """
  %byte_at{n} = getelementptr [{chunk} x i8], ptr %own_others, i64 %other, i64 {n}
  %byte{n} = load i8, ptr %byte_at{n}
  %line{n} = zext i8 %byte{n} to i64
  %products_at{n} = getelementptr <16 x i16>, ptr %slab{n}, i64 %line{n}
  %products{n} = load <16 x i16>, ptr %products_at{n}, align 32
  %wide{n} = zext <16 x i16> %products{n} to <16 x i32>
  %sum{after} = add <16 x i32> %sum{n}, %wide{n}"""


class TableSums:
    """`sum(table[a[i, k], b[k, j]] for k)` for matrices of bytes, exactly."""

    def __init__(self, table: np.ndarray) -> None:
        self._least = int(table.min())
        self._by_input, self._by_weight = (
            np.ascontiguousarray(np.vstack([rows - self._least, 0 * rows[0]]), np.uint16) for rows in (table, table.T)
        )

    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if a.dtype != np.uint8 or b.dtype != np.uint8 or a.shape[1] != b.shape[0]:
            raise ValueError(f"a table cannot multiply {a.dtype}{list(a.shape)} by {b.dtype}{list(b.shape)}")
        sums = np.full((a.shape[0], b.shape[1]), self._least * len(b), np.int64)
        for start in range(0, len(b) if sums.size else 0, _MOST_TERMS):
            left, right = a[:, start : start + _MOST_TERMS], b[start : start + _MOST_TERMS].T
            # Slabs are the dearer part, so the shorter side gets them.
            if len(left) < len(right):
                _add_sums(self._by_input, left, right, sums.T)
            else:
                _add_sums(self._by_weight, right, left, sums)
        return sums


def _add_sums(table: np.ndarray, lanes: np.ndarray, others: np.ndarray, sums: np.ndarray) -> None:
    """`sums[other, lane] += table[lanes[lane, term], others[other, term]]` for every term."""
    count, terms = others.shape
    chunks, blocks = -(-terms // _CHUNK), -(-len(lanes) // _LANES)
    codes = np.full((blocks * _LANES, chunks * _CHUNK), _FILLER, np.uint16)
    codes[: len(lanes), :terms] = lanes
    codes = np.ascontiguousarray(codes.reshape(blocks, _LANES, -1).transpose(0, 2, 1))
    filled = np.zeros((count, chunks * _CHUNK), np.uint8)
    filled[:, :terms] = others
    by_chunk = np.ascontiguousarray(filled.view(f"u{_CHUNK}").T)
    parts = np.zeros((blocks, count, _LANES), np.uint32)
    with _compiling:
        add_blocks = _compiled()[1]
    add_blocks(*(array.ctypes.data for array in (table, codes, by_chunk, parts)), blocks, chunks, count)
    sums += parts.transpose(1, 0, 2).reshape(count, -1)[:, : len(lanes)]


def _shuffle(result: str, width: int, one: str, other: str, picks: list[int]) -> str:
    mask = ", ".join(f"i32 {pick}" for pick in picks)
    return f"\n  %{result} = shufflevector <{width} x i16> %{one}, <{width} x i16> %{other}, <16 x i32> <{mask}>"


def _tile() -> str:
    """Transposes 16 x 8 entries, as two blocks of 8 x 8 side by side: three rounds of interleaving."""
    text = "".join(_PIECE.format(n=n) for n in range(_LANES))
    text += "".join(_shuffle(f"round0_{n}", 8, f"piece{n}", f"piece{n + 8}", list(range(16))) for n in range(8))
    for done in range(3):
        for n in range(8):
            picks = [half + 4 * (n % 2) + place + side for half in (0, 8) for place in range(4) for side in (0, 16)]
            text += _shuffle(f"round{done + 1}_{n}", 16, f"round{done}_{n // 2}", f"round{done}_{n // 2 + 4}", picks)
    return text + "".join(_STORE.format(n=n) for n in range(8))


def _source(target: machine.Target) -> str:
    return _SOURCE.format(
        attributes=target.attributes,
        chunk=_CHUNK,
        rows="".join(_ROW.format(n=n) for n in range(_LANES)),
        tile=_tile(),
        slabs="".join(_SLAB.format(n=n) for n in range(_CHUNK)),
        additions="".join(_ADDITION.format(n=n, after=n + 1, chunk=_CHUNK) for n in range(_CHUNK)),
    )


@cache
def _compiled() -> tuple[machine.Library, Any]:
    """The function, and the library that keeps its code in memory."""
    library = machine.Library(machine.object_code(_source(machine.host()), machine.host()), {})
    return library, library.function("add_blocks", *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 3)
