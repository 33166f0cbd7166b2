"""Writes random loop programs over `x` of shape (n, m), `w` of shape (m, k) and `v` of shape (m,).

Each program draws on a few kinds of statement only, so that many have independent loops, or just miss having them.
"""

import random

INPUTS = {"x": "nm", "w": "mk", "v": "m"}
# Each working array with its axes and the ways that it may start.
WORKING = {
    "a": ("nm", ["x.copy()", "np.zeros((n, m))", "x * v"]),
    "out": ("nk", ["np.zeros((n, k))", "np.full((n, k), 0.5)", "x @ w"]),
    "b": ("m", ["v.copy()", "np.zeros(m)", "np.ones(m)"]),
    "d": ("m", ["v * 0.5", "np.zeros(m)"]),
    "c": ("n", ["np.zeros(n)", "x[:, 0].copy()"]),
    "g": ("nn", ["np.zeros((n, n))", "x @ x.T"]),
}
SMOOTH = ["np.tanh({})", "math.sin({})", "np.cos({})", "math.exp(-({}) ** 2)", "math.sqrt(1 + ({}) ** 2)", "-({})"]
KINKED = ["abs({})", "max({}, 0.1)", "np.minimum({}, 0.3)"]
FLAT = ["assign", "accumulate", "store", "update", "swap", "extreme", "rows", "view", "buffers", "count", "append"]
NESTING = ["reduction", "reduction", "reduction", "branch", "branch", "repeat"]
KINDS = [*FLAT, *NESTING, "leave", "call", "grow", "sift", "splice"]
HELPERS = """
def clipped(value, limit):
    if value > limit:
        return limit + 0.1 * value
    if value < -0.7137:
        return 0
    return value * value


def first_above(values, level):
    for value in values:
        if value > level + 0.0137:
            return value * level
    return -level


def nudge(values, place, by):
    values[place] = 0.5 * values[place] + by
"""


class Writer:
    signature = "x, w, v"

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.kinds = self.rng.sample(KINDS, self.rng.choice([1, 2, 2, 3, 3, 4, 6]))
        self.kinds.append(self.pick("store", "update", "accumulate"))
        self.written = self.rng.sample(sorted(WORKING), self.pick(1, 1, 2, 3))
        if "buffers" in self.kinds:
            self.written = sorted({*self.written, "b", "d"})
        self.axes = INPUTS | {name: WORKING[name][0] for name in self.written}
        self.scalars = ["s", "t", "u"][: self.pick(1, 2, 3)]
        # How often an index is not just the loop's own, and how often a written value is read again.
        self.odd, self.feedback = self.pick(0, 0, 0.15, 0.4), self.pick(0, 0.15, 0.5)
        self.loops, self.temporaries, self.lines, self.depth, self.names = [], [], [], 1, 0

    def pick(self, *options):
        return self.rng.choice(options)

    def chance(self, probability):
        return self.rng.random() < probability

    def fresh(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def emit(self, line):
        self.lines.append("    " * self.depth + line)

    def constant(self):
        return f"{self.rng.uniform(0.1, 1.2):.3f}"

    def index(self, axis):
        own = [name for name, size in self.loops if size == axis]
        if own and not self.chance(self.odd):
            return self.pick(*own)
        options = ["0", "-1"] + [f"{name} % {axis}" for name, _ in self.loops]
        for name in own:
            options += [f"{name} - 1", f"{name} - 1", f"-1 - {name}", f"({name} + 1) % {axis}", f"{name} // 2"]
        if "count" in self.kinds:
            options.append(f"count % {axis}")
        if self.chance(self.odd / 2):
            return f"int(abs({self.element('x', plain=True)}) * 5) % {axis}"
        return self.pick(*options)

    def element(self, name, plain=False):
        first = [next((each for each, size in self.loops if size == axis), "0") for axis in self.axes[name]]
        indices = first if plain else map(self.index, self.axes[name])
        return f"{name}[{self.pick(', ', ', ', '][').join(indices)}]"

    def readable(self):
        return self.pick(*(self.written if self.chance(self.feedback) else INPUTS))

    def line_of(self, name, axis):
        """A view of `name` along `axis`."""
        place = self.pick(*(place for place, each in enumerate(self.axes[name]) if each == axis))
        return f"{name}[{', '.join(':' if n == place else self.index(each) for n, each in enumerate(self.axes[name]))}]"

    def vector(self, axis):
        names = [name for name in self.axes if axis in self.axes[name]]
        return self.line_of(self.pick(*(name for name in names if name in INPUTS or self.chance(self.feedback))), axis)

    def atom(self):
        if self.temporaries and self.chance(0.4):
            return self.pick(*self.temporaries)
        if self.chance(self.feedback):
            return self.pick(*self.scalars)
        if self.chance(0.1):
            return self.pick(self.constant(), *(f"0.2 * {name}" for name, _ in self.loops))
        if "rows" in self.kinds and self.chance(0.3):
            axis = self.pick(*"nmk")
            whole = self.pick("np.sum({})", "{}.max()", "np.dot({}, {})", "np.sum({}[:{end}])", "{}[{end}:].sum()")
            return whole.format(self.vector(axis), self.vector(axis), end=self.index(axis))
        return self.element(self.readable())

    def expression(self, depth=2):
        if not depth or self.chance(0.25):
            return self.atom()
        first, form = self.expression(depth - 1), self.rng.random()
        if form < 0.3:
            return self.pick(*SMOOTH, *KINKED).format(first)
        second = self.expression(depth - 1)
        if form < 0.9:
            return self.pick("({} + {})", "({} - {})", "{} * {}", "{} * {}", "{} / (1 + ({}) ** 2)").format(
                first, second
            )
        return self.pick(f"max({first}, {second})", f"({first} if {self.condition()} else {second})")

    def condition(self):
        if self.loops and self.chance(0.35):
            (name, size), (other, _) = self.pick(*self.loops), self.pick(*self.loops)
            return self.pick(f"{name} > 0", f"{name} % 2 == 0", f"{name} != {other} - 1", f"{name} < {size} - 1")
        # The odd constant keeps two spellings of one value from being compared.
        simple = (
            f"{self.atom()} {self.pick('<', '>', '>=')} {self.pick('', f'{self.atom()} + ')}{self.constant()}37 - 0.6"
        )
        return f"{simple} {self.pick('and', 'or')} {self.condition()}" if self.chance(0.15) else simple

    def target(self):
        return self.element(self.pick(*self.written))

    def assign(self):
        value = self.expression()
        name = self.pick(*self.scalars, self.fresh("p"))
        self.emit(f"{name} = {value}")
        if name not in self.scalars:
            self.temporaries.append(name)

    def changed(self, target):
        form = self.pick("{} += {}", "{} += {}", "{} -= {}", "{} *= np.cos({})", "{0} = 0.5 * {0} + {1}")
        self.emit(form.format(target, self.expression()))

    def accumulate(self):
        self.changed(self.pick(*self.scalars))

    def update(self):
        self.changed(self.target())

    def store(self):
        self.emit(f"{self.target()} = {self.expression()}")

    def swap(self):
        first, second = (self.pick(self.target(), *self.scalars) for _ in range(2))
        self.emit(f"{first}, {second} = {second}, {self.pick(first, f'{first} * {self.atom()}')}")

    def extreme(self, best=None):
        best, value = best or self.pick(self.target(), *self.scalars), self.expression()
        if self.chance(0.4):
            return self.emit(f"{best} = {self.pick('max', 'min')}({best}, {value})")
        self.emit(f"if {value} {self.pick('>', '>', '<', '>=')} {best}:")
        self.emit(f"    {best} = {value}")

    def rows(self):
        name = self.pick(*self.written)
        axis = self.pick(*self.axes[name])
        into, source = self.pick(
            ("", ""), ("", ""), ("[1:]", "[:-1]"), ("[:-1]", "[1:]"), ("", "[::-1]"), ("[::2]",) * 2
        )
        value = self.pick("{} * {}", "np.tanh({} + {})", "{}").format(self.vector(axis) + source, self.atom())
        self.emit(f"{self.line_of(name, axis)}{into} {self.pick('=', '+=', '-=')} {value}")

    def view(self):
        name, alias = self.pick(*self.written), self.fresh("r")
        axis = self.pick(*self.axes[name])
        self.emit(f"{alias} = {self.line_of(name, axis)}{self.pick('', '', '[::-1]', '.copy()')}")
        self.axes[alias] = axis
        self.written.append(alias)
        self.emit(self.pick(f"{alias} *= np.cos({self.atom()})", f"{self.element(alias)} += {self.expression(1)}"))

    def buffers(self):
        self.emit(self.pick("b, d = d, b", "d = b", "d = b.copy()", "b = np.tanh(b + d)", f"b = d * {self.atom()}"))

    def count(self):
        self.emit(self.pick("count += 1", "count += 1", "count += 2", "count = 0"))

    def append(self):
        self.emit(
            self.pick("kept.append({})", "kept.append({})", "kept.append(0.5 * kept[-1] + {})").format(
                self.expression()
            )
        )

    def grow(self):
        self.emit(f"grown = np.append(grown, {self.pick(self.expression(1), self.vector('m'))})")

    def sift(self):
        level = f"{self.atom()} - {self.constant()}37"
        forms = [f"pool[pool > {level}]", "pool[1:]", f"np.cos(pool[::-1] + {self.atom()})", self.vector("n")]
        self.emit(f"pool = {self.pick(*forms, f'np.append(pool[1:], {self.atom()})')}")

    def splice(self):
        value = self.expression(1)
        self.emit(self.pick(*(form.format(value) for form in ("queue.append({})", "queue.insert(1, {})"))))
        self.emit(f"if {self.condition()}:")
        self.emit(f"    {self.pick('queue.pop(0)', 'del queue[-1]', 'del queue[1:3]', 'queue = queue[-2:]')}")

    def call(self):
        name = self.pick(*self.written)
        axis = self.pick(*self.axes[name])
        value = self.pick(
            f"clipped({self.atom()}, {self.atom()} + 0.0137)", f"first_above({self.vector('m')}, {self.atom()})"
        )
        self.emit(f"nudge({self.line_of(name, axis)}, {self.index(axis)}, {value})")

    def reduction(self):
        total, is_extreme = self.fresh("p"), self.chance(0.3)
        self.emit(f"{total} = {self.pick('0', '0.0', self.atom(), *['-np.inf', 'np.inf'] * is_extreme)}")
        self.loop(lambda: self.guarded(lambda: (self.extreme if is_extreme else self.changed)(total)))
        self.emit(f"{self.pick(self.target(), self.target(), *self.scalars)} {self.pick('=', '+=')} {total}")

    def guarded(self, body):
        if self.chance(0.2):
            self.block(f"if {self.condition()}:", body)
        else:
            body()

    def branch(self):
        self.block(f"if {self.condition()}:", self.statements)
        if self.chance(0.2):
            self.block(f"elif {self.condition()}:", self.statements)
        if self.chance(0.5):
            self.block("else:", self.statements)

    def leave(self):
        if not self.loops:
            return self.accumulate()
        self.emit(f"if {self.condition()}:")
        self.emit(f"    {self.pick('continue', 'break')}")

    def repeat(self):
        size = self.fresh("p")
        self.emit(f"{size} = 2 * abs(np.tanh({self.atom()})) + 0.01")

        def body():
            self.emit(f"{size} *= 0.55")
            self.temporaries.append(size)
            self.statements()

        self.block(f"while {size} > 0.4137:", body)

    def loop(self, body):
        unused = [axis for axis in "nmk" if all(size != axis for _, size in self.loops)]
        axis, name, item = self.pick(*unused * 3, *"nm"), self.fresh("i"), self.fresh("p")
        ranges = [f"reversed(range({axis}))", f"range(1, {axis})", f"range(0, {axis}, 2)", f"range(3, {axis} - 1)"]
        for outer, size in self.loops:
            ranges += [f"range({outer} + 1, {axis})", f"range(min({outer}, {axis}))"]
            ranges += [f"range({outer})", f"range({outer}, -1, -1)"] * (size == axis)
        enumerated = self.chance(0.12)
        over = self.pick(*ranges) if self.chance(0.1 + self.odd) else f"range({axis})"
        heading = f"for {name}, {item} in enumerate({self.vector(axis)}):" if enumerated else f"for {name} in {over}:"
        self.loops.append((name, axis))
        self.block(heading, lambda: (self.temporaries.extend([item] * enumerated), body()))
        self.loops.pop()

    def block(self, heading, body):
        """Names that the block makes are not used after it, because it may never run."""
        self.emit(heading)
        scope = dict(self.axes), list(self.written), list(self.temporaries)
        self.depth += 1
        body()
        self.depth -= 1
        self.axes, self.written, self.temporaries = scope

    def statements(self):
        for _ in range(self.pick(1, 1, 2, 2, 3) if len(self.lines) < 16 else 1):
            may_nest = self.depth < 5 and len(self.loops) < 3 and len(self.lines) < 24
            if may_nest and self.chance((0.85, 0.5, 0.15)[len(self.loops)]):
                self.loop(self.statements)
            else:
                kinds = [kind for kind in self.kinds if may_nest or kind not in NESTING]
                getattr(self, self.pick(*kinds))()

    def begin(self):
        """Sets the variables up, and gives the results."""
        results = [*self.written, *self.rng.sample(self.scalars, self.rng.randint(0, len(self.scalars)))]
        self.emit("(n, m), k = x.shape, w.shape[1]")
        for name in self.written:
            self.emit(f"{name} = {self.pick(*WORKING[name][1])}")
        for name in self.scalars:
            self.emit(f"{name} = {self.pick('0', '0.0', '0.5', 'v[0]', 'w[-1, 0]')}")
        if "count" in self.kinds:
            self.emit("count = 0")
            results.append("count * v[0]")
        if "append" in self.kinds:
            self.emit("kept = [v[0]]")
            results.append(self.pick("np.sum(np.array(kept) ** 2)", "sum(kept) / len(kept)", "kept[-1]"))
        if "grow" in self.kinds:
            self.emit("grown = v[:1]")
            results.append(self.pick("grown", "np.sum(np.sin(grown))"))
        if "sift" in self.kinds:
            self.emit("pool = v * 1.0")
            results.append("np.sum(pool * np.arange(1, len(pool) + 1))")
        if "splice" in self.kinds:
            self.emit("queue = [v[0], v[-1]]")
            results.append("sum(place * item for place, item in enumerate(queue)) + v[0]")
        return results

    def program(self):
        results = self.begin()
        self.statements()
        self.emit(f"return {', '.join(f'{name} + 0.0' if name in self.scalars else name for name in results)},")
        return "\n".join([f"def program({self.signature}):", *self.lines, ""])


def program(seed):
    """The source text of one function."""
    return Writer(seed).program()
