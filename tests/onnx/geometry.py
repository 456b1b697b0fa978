"""Seeded random sizes and attributes, for the ops in which an index is easily off by one."""

import random

import numpy as np

from models import floats, integers, single, stored, written

CASES_OF_EACH = 40
CHOICES = random.Random(14)
pick = CHOICES.choice


def some(count, low, high):
    return [CHOICES.randint(low, high) for _ in range(count)]


def padding(kernel, allows_same):
    if allows_same and pick([False, False, True]):
        return {"auto_pad": pick(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    return {"pads": [CHOICES.randrange(size) for size in kernel * 2]}


def conv():
    rank, groups = pick([1, 2, 2, 3]), pick([1, 1, 3])
    kernel, dilations = some(rank, 1, 3), pick([[1] * rank, some(rank, 1, 2)])
    inner, outer = some(2, 1, 4)
    x = floats(2, groups * inner, *some(rank, 5, 8))
    bias = pick([None, stored(floats(groups * outer))])
    window = {"strides": some(rank, 1, 3), "dilations": dilations, "group": groups}
    window |= padding(kernel, allows_same=max(dilations) == 1)
    return single("Conv", [x, stored(floats(groups * outer, inner, *kernel)), bias], **window)


def conv_transpose():
    rank, groups = pick([1, 2, 2, 3]), pick([1, 1, 2])
    kernel, strides = some(rank, 1, 4), some(rank, 1, 3)
    inner, outer = some(2, 1, 3)
    x = floats(2, groups * inner, *some(rank, 4, 6))
    weights = stored(floats(groups * inner, outer, *kernel))
    window = {"strides": strides, "dilations": some(rank, 1, 2), "group": groups}
    window |= padding(kernel, allows_same=False)
    window["output_padding"] = [CHOICES.randrange(stride) for stride in strides]
    return single("ConvTranspose", [x, weights, stored(floats(groups * outer))], **window)


def pool():
    rank = pick([1, 2, 2, 3])
    kernel = some(rank, 1, 3)
    x = floats(2, 3, *some(rank, 5, 8))
    strides = [CHOICES.randint(1, size) for size in kernel]
    window = {"kernel_shape": kernel, "strides": strides} | padding(kernel, allows_same=True)
    if "pads" in window:
        window["ceil_mode"] = pick([0, 1])
    match pick(["max", "indices", "average"]):
        case "max":
            return single("MaxPool", [x], **window)
        case "indices":
            return single("MaxPool", [x], outputs="y,indices", storage_order=pick([0, 1]), **window)
        case _:
            return single("AveragePool", [x], count_include_pad=pick([0, 1]), **window)


def resize():
    x = floats(1, 2, *some(2, 3, 9))
    mapping = pick(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
    how = {"mode": pick(["nearest", "linear", "cubic"]), "coordinate_transformation_mode": mapping}
    if how["mode"] == "nearest":
        how["nearest_mode"] = pick(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    if pick([False, True]):
        return single("Resize", [x, None, None, stored([1, 2, *some(2, 1, 14)])], **how)
    factors = [1, 1, pick([0.5, 1.5, 2, 3]), pick([0.75, 2, 4])]
    return single("Resize", [x, None, stored(factors, np.float32)], **how)


def slices():
    axes = CHOICES.sample([0, -2, 2], pick([1, 2, 3]))
    bounds = [*range(-7, 8), -(2**63), 2**62]
    starts, ends = ([pick(bounds) for _ in axes] for _ in range(2))
    steps = [pick([1, 1, 2, 3, -1, -2]) for _ in axes]
    return single("Slice", [floats(4, 5, 6), *map(stored, (starts, ends, axes, steps))])


def pad():
    mode = pick(["constant", "reflect", "edge", "wrap"])
    pads = some(6, -1 if mode == "constant" else 0, 2)
    return single("Pad", [floats(3, 4, 5), stored(pads), stored(0.5, np.float32)], mode=mode)


def gather():
    """Stored indices, which are a slice where they count up."""
    table = floats(3, 4, 6)
    shape = pick([[], [1], [2], [2, 1], [1, 3]])
    positions = pick([-3, 0]) + np.arange(np.prod(shape, dtype=int)).reshape(shape)
    if pick([True, False]):
        return single("Gather", [table, stored(positions * pick([1, 1, 0]))], axis=pick([0, 1, -1]))
    lengths = table.shape[: pick([1, 2, 3])]
    positions = (positions * pick([1, 1, 2]) + pick([0, 3, 5])) % np.prod(lengths)
    coordinates = np.stack(np.unravel_index(positions, lengths), axis=-1)
    return single("GatherND", [table, stored(coordinates - pick([0, np.array(lengths)]))])


def repeats():
    """Operands that only repeat along some axes."""
    first, second, third = ([pick([1, size]) for size in (2, 3, 4)] for _ in range(3))
    text = f"""<ir_version: 10, opset_import: ["" : 18]>
    g (float{first} a, float{second} b) => (float y) {{
        shape = Constant<value_ints = [2, 3, 4]>()
        truths_shape = Constant<value_ints = {third}>()
        truths = ConstantOfShape<value = bool[1] {{1}}>(truths_shape)
        wide = Expand(a, shape)
        is_less = Less(wide, b)
        both = And(truths, is_less)
        chosen = Where(both, wide, b)
        y = {pick(["Trilu", "Flatten", "Softmax", "Identity"])}(chosen)
    }}"""
    return written("repeats", text, {"a": floats(*first), "b": floats(*second)})


def matmul():
    batches = [[], [1], [3], [2, 1], [2, 3]]
    a = pick([[5], *([*batch, 4, 5] for batch in batches)])
    b = pick([[5], *([*batch, 5, 2] for batch in batches)])
    return single("MatMul", [floats(*a), pick([stored, np.asarray])(floats(*b))])


def einsum():
    sizes = {"a": 2, "b": 3, "c": 4, "d": 5}
    terms = ["".join(CHOICES.sample("abcd", pick([1, 2, 3]))) for _ in range(pick([1, 2, 2, 3]))]
    used = sorted(set("".join(terms)))
    result = "".join(CHOICES.sample(used, CHOICES.randint(0, len(used))))
    # A result may be one sum, which terms of both signs could cancel to rounding noise.
    operands = [np.abs(floats(*(sizes[letter] for letter in term))) for term in terms]
    return single("Einsum", operands, equation=f"{','.join(terms)}->{result}")


def recurrent():
    op = pick(["RNN", "GRU", "LSTM"])
    direction = pick(["forward", "reverse", "bidirectional"])
    ways = 2 if direction == "bidirectional" else 1
    width = 4 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    weights = [stored(floats(ways, *shape) / 2) for shape in ([width, 3], [width, 4], [2 * width])]
    lengths = pick([None, integers(np.int32, 2, 1, 5)])
    operands = [floats(5, 2, 3), *weights, lengths, pick([None, floats(ways, 2, 4)])]
    how = {"hidden_size": 4, "direction": direction, "outputs": "y,hidden"}
    if op == "GRU":
        how["linear_before_reset"] = pick([0, 1])
    if op == "LSTM":
        operands += [floats(ways, 2, 4), pick([None, stored(floats(ways, 12))])]
        how["outputs"] += ",cell"
    return single(op, operands, **how)


def cases():
    for make in (
        conv,
        conv_transpose,
        pool,
        resize,
        slices,
        pad,
        gather,
        repeats,
        matmul,
        einsum,
        recurrent,
    ):
        for _ in range(CASES_OF_EACH):
            yield make()
