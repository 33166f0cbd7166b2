"""Running extremes: only the last store to such a cell has a gradient.

The loop is run without a gradient and notes the iteration that stored last. That iteration's value is
then worked out once more, so the backward pass visits one iteration and saves only its indices.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.flow import gradient_edges, may_decide_otherwise, reached
from gradmend.compiler.backends.loops.statements import Block, Check, For, If, Let, Load, Memory, Statement, Store
from gradmend.compiler.backends.loops.traversal import (
    blocks_of,
    free_in,
    made_by,
    made_in,
    rewrite,
    walk,
    with_blocks,
    written_in,
)
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import symbol

# Each enclosing statement, with what comes before the next step inside it.
Path = list[tuple[Statement, Block]]


def _stores(statement: Statement, path: Path) -> Iterator[tuple[Store, Path]]:
    for block in blocks_of(statement):
        for n, inner in enumerate(block):
            if isinstance(inner, Store) and not inner.at:
                yield inner, [*path, (statement, block[:n])]
            elif blocks_of(inner):
                yield from _stores(inner, [*path, (statement, block[:n])])


def _recipe(loop: For, store: Store, path: Path) -> Block | None:
    """The statements that give the stored value from the loop indices, if they would do so after the loop too."""
    before = [statement for _, block in path for statement in block]
    wanted = set(free_in([store])) - {store.memory}
    recipe: Block = []
    for statement in reversed(before):
        if made_by(statement) in wanted or written_in([statement]) & wanted:
            recipe.insert(0, statement)
            wanted.update(free_in([statement]))
    own, included = made_in(recipe), set(walk(recipe))
    touched = {each for each in wanted if isinstance(each, Memory)} | written_in(recipe)
    for statement in walk(loop.body):
        writes_it = isinstance(statement, Store) and statement.memory in touched
        if writes_it and (statement not in included or statement.memory not in own):  # type: ignore[union-attr]
            return None
    if may_decide_otherwise([*recipe, store]):
        return None
    return rewrite(recipe, lambda statement: [] if isinstance(statement, Check) else None)


def _running_extremes(loop: For) -> Iterator[tuple[Store, Path, Block]]:
    inside, found = made_in([loop]), list(_stores(loop, []))
    stopped = {s.out for s in walk(loop.body) if isinstance(s, Let) and s.op == "stop_gradient"}
    for store, path in found:
        cell = store.memory
        if cell in inside or cell.kind != "float" or store.add or not isinstance(store.value, Value):
            continue
        if store.value in stopped:
            continue
        if sum(other.memory is cell for other, _ in found) > 1 or not any(isinstance(s, If) for s, _ in path):
            continue
        edges = list(gradient_edges(loop.body))
        fed = reached(edges, [result for source, result in edges if source is cell])
        if fed <= inside and (recipe := _recipe(loop, store, path)) is not None:
            yield store, path, recipe


def _separate(b: Builder, loop: For) -> None:
    """Emits `loop` with its running extremes split into a search and a second look at the winner."""
    extremes = list(_running_extremes(loop))
    shadows: dict[Memory, Memory] = {}
    notes: dict[Memory, dict[Value, Memory]] = {}
    for store, path, _ in extremes:
        shadows[store.memory] = b.cell(b.op("stop_gradient", b.load(store.memory)))
        # A first index of -1 says that nothing was stored.
        notes[store.memory] = {
            each.index: b.cell(0 if n else -1, narrow=isinstance(each.count, int) and each.count < 2**31)
            for n, (each, _) in enumerate(path)
            if isinstance(each, For)
        }

    def search(statement: Statement) -> Block | None:
        if isinstance(statement, Load) and statement.memory in shadows:
            return [replace(statement, memory=shadows[statement.memory])]
        if not isinstance(statement, Store) or statement.memory not in shadows:
            return None
        with b.aside() as block:
            b.store(shadows[statement.memory], (), b.op("stop_gradient", statement.value))
            for index, note in notes[statement.memory].items():
                b.store(note, (), symbol(index))
        return block

    (searching,) = rewrite([loop], search)
    b.emit(with_blocks(searching, separate_winners))
    for store, _, recipe in extremes:
        with b.when(b.op("less_equal", 0, b.load(notes[store.memory][loop.index]))):
            b.block += [*(Load(index, note, ()) for index, note in notes[store.memory].items()), *recipe, store]


def separate_winners(block: Block) -> Block:
    """The result defines some values twice, which `simplify` undoes."""
    b = Builder()
    for statement in block:
        if isinstance(statement, For):
            _separate(b, statement)
        else:
            b.emit(with_blocks(statement, separate_winners))
    return b.block
