"""Adds mixed dtypes, Python scalars, stores, draws and prints to the loop programs.

`single` and `half` are NumPy's float32 and float16. `box` is an object that outlives the call.
"""

from tests.compiler.programs import generate

KINDS = ["rounded", "narrow", "integers", "clock", "attribute", "state", "argument", "draw", "report"]


class Writer(generate.Writer):
    signature = "x, w, v, box, rate, steps"

    def __init__(self, seed):
        super().__init__(seed)
        self.extras = self.rng.sample(KINDS, self.pick(1, 1, 2, 3))
        self.kinds = [*self.kinds[-3:], *self.extras, *self.extras]

    def atom(self):
        if self.chance(0.1):
            return self.pick("rate", "(steps / 4)", f"(rate ** {self.pick('steps', '-1')} / 3)", "2 ** -steps")
        for kind, spelling in (("attribute", "box.total"), ("clock", "time"), ("state", f"box.h[{self.index('m')}]")):
            if kind in self.extras and self.chance(0.15):
                return spelling
        return super().atom()

    def rounded(self):
        value = self.expression(1)
        form = self.pick("np.float64(single({}))", "float(half({}))", "np.asarray({}).astype(half).astype(float)")
        self.emit(f"{self.target()} {self.pick('=', '+=')} {form.format(value)}")

    def narrow(self):
        element = f"low[{self.index('m')}]"
        self.emit(
            self.pick(f"{element} += {self.expression(1)}", f"low *= np.cos({self.atom()})", "low = low * 0.7 + 0.1")
        )
        self.emit(f"{self.target()} += {self.pick(element, 'low.sum()', f'{element} * rate')}")

    def integers(self):
        element = f"levels[{self.index('m')}]"
        self.emit(self.pick(f"{element} *= 5", "levels = levels // 3 + 41", f"{element} += steps", "levels -= 77"))
        self.emit(f"{self.target()} += {self.pick(element, 'levels.sum()', f'({element} % 7)')} / 300 * {self.atom()}")

    def clock(self):
        self.emit(self.pick("time += 0.1", "time += rate / 3", f"time = 0.5 * time + float({self.atom()})"))

    def attribute(self):
        self.emit(self.pick("box.calls += 1", f"box.total = {self.expression(1)}", f"box.total += {self.atom()}"))

    def state(self):
        row, element = self.vector("m"), f"box.h[{self.index('m')}]"
        self.emit(self.pick(f"box.h = np.tanh(box.h + {row})", f"box.h = {row} * 0.5", f"{element} = {self.atom()}"))

    def argument(self):
        self.changed(self.element("v"))

    def draw(self):
        noise = self.pick("np.random.normal()", "box.rng.uniform()", f"box.rng.normal(size=m)[{self.index('m')}]")
        self.emit(f"{self.target()} += {self.pick(noise, '(np.random.rand() < 0.5)')} * {self.atom()}")

    def report(self):
        self.emit(f"print({self.pick('steps', *(name for name, _ in self.loops))}, f'{{{self.element('x')}:.2f}}')")

    def begin(self):
        results = super().begin()
        if "narrow" in self.extras:
            self.emit(f"low = v.astype({self.pick('single', 'single', 'half')})")
        if "integers" in self.extras:
            self.emit(f"levels = (v * 30).astype(np.{self.pick('int8', 'int16', 'int32', 'int64')})")
        if "clock" in self.extras:
            self.emit("time = 0.0")
        if "state" in self.extras:
            self.emit("box.h = box.h * v")
        return results + ["time * v[0]"] * ("clock" in self.extras) + ["v"] * ("argument" in self.extras)


def program(seed):
    return Writer(seed).program()
