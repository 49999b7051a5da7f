"""Execute a Mosaic kernel's PTX in NumPy, a block at a time.

A register is an array with an entry for each thread, and the threads go in step. So this checks
the code that the compiler made, its addresses and its rounding, but it cannot see a race.
"""

import operator
import re

import numpy as np

THREADS = np.arange(128, dtype=np.uint32)
TYPES = {"f32": "f4", "b32": "u4", "u32": "u4", "s32": "i4", "pred": "?"}
TYPES |= {"b64": "u8", "u64": "u8", "s64": "i8"}
SPACING = 40  # operand i lies at the address (i + 1) << SPACING, and shared memory at 0
SHARED_BYTES = 99 * 1024  # the most that every card which is served gives a block
POISON = np.float32(np.nan).view(np.uint32)

PLAIN = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "neg": operator.neg,
    "abs": abs,
    "min": np.minimum,
    "max": np.maximum,
    "mov": lambda a: a,
    "cvta": lambda a: a,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype(float) * b + c,
    "bfe": lambda a, start, length: (a >> start) & ((1 << length) - 1),
}
APPROXIMATE = {"rsqrt": lambda a: 1 / np.sqrt(a), "sqrt": np.sqrt, "rcp": np.reciprocal}
APPROXIMATE["div"] = np.divide
IGNORED = ("bar", "fence", "elect")


def parse(text):
    """The instructions as (guard, words of the name, operands), and the place of each label."""
    lines = text[text.index("\n{") + 2 : text.index("\n}")].splitlines()
    code, labels = [], {}
    for line in (line.partition("//")[0].strip() for line in lines):
        if line.endswith(":"):
            labels[line[:-1]] = len(code)
        elif line and not line.startswith("."):
            words = re.findall(r"[^\s,{};]+", line)
            guard = words.pop(0)[1:] if line.startswith("@") else None
            code.append((guard, words[0].split("."), words[1:]))
    return code, labels


def compare(test, a, b):
    """A test that ends in "u" is also true of NaN, and no other is."""
    if test in ("nan", "num"):
        return (np.isnan(a) | np.isnan(b)) == (test == "nan")
    found, unordered = getattr(operator, test[:2])(a, b), (a != a) | (b != b)
    return found | unordered if test.endswith("u") else found & ~unordered


class Block:
    def __init__(self, index, arrays, bias):
        self.registers = {"%tid.x": THREADS, "%ctaid.x": np.full_like(THREADS, index)}
        self.memories = [
            np.full(SHARED_BYTES // 4, POISON),
            *(a.view("u4").ravel() for a in arrays),
        ]
        self.bias = bias

    def value(self, word, kind):
        dtype = np.dtype(TYPES[kind])
        if word.startswith("!"):
            return ~self.registers[word[1:]]
        if word.startswith("%"):
            found = self.registers[word]
            return found.view(dtype) if found.itemsize == dtype.itemsize else found.astype(dtype)
        if word.startswith("0f"):
            return np.full(len(THREADS), int(word[2:], 16), "u4").view(dtype)
        return np.full(len(THREADS), 0 if "shmem" in word else int(word, 0)).astype(dtype)

    def locate(self, word, width):
        base, _, offset = word[1:-1].partition("+")
        address = self.value(base, "s64") + int(offset or 0)
        which, within = np.divmod(address, 1 << SPACING)
        assert (which == which[0]).all() and which[0] >= 0, "an address is out of bounds"
        assert not (within % (4 * width)).any(), "an address is misaligned"
        return self.memories[which[0]], within // 4  # indexing checks the upper bound

    def compute(self, name, operands):
        op, kind = name[0], name[-1]
        if op == "selp":
            choices = (self.value(word, kind) for word in operands[:2])
            return np.where(self.value(operands[2], "pred"), *choices)
        if op == "shfl":
            lane = self.value(operands[1], "u32")
            source = {"bfly": THREADS ^ lane, "idx": THREADS // 32 * 32 + lane}[name[2]]
            return self.value(operands[0], kind)[source]
        if op == "setp":
            found = compare(name[1], *(self.value(word, kind) for word in operands[:2]))
            # It may go on to combine its answer with another predicate.
            return PLAIN[name[2]](found, self.value(operands[2], "pred")) if name[3:] else found
        values = [self.value(word, kind) for word in operands]
        if op == "cvt":
            assert kind != "f32" or name[1] == "rzi", name
            return values[0].astype(TYPES[name[-2]])
        if op in APPROXIMATE:
            exact = APPROXIMATE[op](*(a.astype(float) for a in values))
            return (exact * (1 + self.bias * ("rn" not in name))).astype("f4")
        if "wide" in name:
            wide = [a.astype("i8") for a in values[:2]]
            return PLAIN[op](*wide, *(self.value(word, "s64") for word in operands[2:]))
        if op in ("min", "max") and kind == "f32" and "NaN" not in name:
            return getattr(np, f"f{op}")(*values)
        assert not {"hi", "ftz", "sat"} & set(name), name
        return PLAIN[op](*values).astype(TYPES[kind])

    def execute(self, name, operands):
        if name[0] == "ld" and name[1].startswith("param"):
            index = int(operands[1][:-1].rpartition("_")[2])
            self.registers[operands[0]] = np.full(len(THREADS), (index + 1) << SPACING)
        elif name[0] == "ld":
            memory, places = self.locate(operands[-1], len(operands) - 1)
            for i, word in enumerate(operands[:-1]):
                self.registers[word] = memory[places + i]
        elif name[0] == "st":
            memory, places = self.locate(operands[0], len(operands) - 1)
            for i, word in enumerate(operands[1:]):
                memory[places + i] = self.value(word, "b32")
        elif name[0] not in IGNORED:
            self.registers[operands[0]] = self.compute(name, operands[1:])

    def run(self, code, labels):
        place = 0
        while True:
            (guard, name, operands), place = code[place], place + 1
            if guard:
                active = self.value(guard, "pred")
                assert (active == active[0]).all(), "the threads diverge"
                if not active[0]:
                    continue
            if name[0] == "ret":
                return
            if name[0] == "bra":
                place = labels[operands[0]]
            else:
                self.execute(name, operands)


@np.errstate(all="ignore")
def run(kernel, blocks, inputs, shapes, bias):
    """The kernel's results. Each approximate instruction errs by `bias`, always the same way."""
    results = [np.full(shape, np.nan, np.float32) for shape in shapes]
    code, labels = parse(kernel.ptx)
    arrays = [*map(np.array, inputs), *results]
    for index in range(blocks):
        Block(index, [arrays[i] for i in kernel.parameters], bias).run(code, labels)
    return results
