"""Ways to damage the arguments of a call."""

import math
import re

import torch

from tests.raw.memory import UNDER_ASAN, Held, span_of

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64, torch.uint8]
ODD_DTYPES = [torch.bool, torch.int8, torch.int16, torch.complex64, torch.float8_e5m2]
REALS = [math.nan, math.inf, -math.inf, 0.0, -1.0, 0.5, 1.0, 3.0, 1e-310, 1e30, -1e30, 1.7e308, -1.7e308]
WORDS = ["", "none", "sum", "mean", "pdf", "phone", "lower", "upper", "symmetric", "%s\N{SNOWMAN}"]
#: Around the sizes at which kernels change their schedule.
SIZES = [0, 1, 2, 3, 4, 7, 8, 16, 31, 32, 33, 64, 65, 127, 128, 129, 256, 257, 513, 1024, 1025, 2049, 4099]
#: A real tensor's work is in proportion to its elements, so this keeps calls quick.
MOST_ELEMENTS = 2**15
#: Sizes that no machine can allocate. The smaller ones need ASan's limit on allocations.
HUGE_SIZES = [2**46 + 3, 2**62, *([2**31 - 1, 2**32 + 3] if UNDER_ASAN else [])]
EXTREMES = [2**30, 2**31 - 2, 2**31 - 1, -(2**31), 2**32 + 1, 2**63 - 1, -(2**63)]


def resized(tensor, shape):
    """Cut or repeated along each dimension, so that the values stay plausible."""
    if math.prod(shape) > max(MOST_ELEMENTS, 2 * tensor.numel()):
        return tensor
    if 0 in shape or tensor.numel() == 0:
        # PyTorch refuses some huge shapes even without elements.
        fits = math.prod(max(n, 1) for n in shape) < 2**63
        return torch.zeros(shape, dtype=tensor.dtype) if fits else tensor
    for dimension, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old != new:
            tensor = tensor.index_select(dimension, torch.arange(new) % old)
    return tensor


def restrided(tensor, strides, offset):
    view = torch.empty(0, dtype=tensor.dtype, device="meta").as_strided(tensor.shape, strides, offset)
    return resized(tensor.flatten().clone(), [span_of(view)]).as_strided(tensor.shape, strides, offset)


def types_in(schema):
    """As the schema spells them: PyTorch prints the type of a SymInt as int."""
    return {
        x.name: re.search(rf"([^\s(]+(\(\w!\))?) {x.name}[,)=]", str(schema))[1] for x in schema.arguments
    }


def copied(call):
    return {name: list(x) if isinstance(x, list) else x for name, x in call.items()}


class Damage:
    """The arguments of one call. Each public method damages them in one way, where it applies."""

    def __init__(self, schema, call, donor, rng):
        self.arguments = copied(call)
        self._types = types_in(schema)
        self._donor = donor
        self._rng = rng

    def _places(self, condition):
        """(container, key) of each tensor that meets the condition."""
        lists = [x for x in self.arguments.values() if isinstance(x, list)]
        places = [(self.arguments, name) for name in self.arguments]
        places += [(entries, index) for entries in lists for index in range(len(entries))]
        return [(box, key) for box, key in places if isinstance(box[key], Held) and condition(box[key].host)]

    def _some(self, options):
        """One of them, if there are any."""
        return [self._rng.choice(options)] if options else []

    def _change(self, places, function):
        for box, key in places:
            box[key] = Held(function(box[key].host), box[key].device)

    def _change_one(self, function, condition=lambda tensor: True):
        self._change(self._some(self._places(condition)), function)

    def _named(self, *kinds):
        return self._some([name for name, kind in self._types.items() if any(k in kind for k in kinds)])

    def _sizes(self):
        return sorted({n for box, key in self._places(torch.is_tensor) for n in box[key].host.shape})

    def _integer(self, near, extremes=EXTREMES):
        rng = self._rng
        size = rng.choice(self._sizes() or [0]) % MOST_ELEMENTS
        kinds = [[near - 1, near + 1], [size - 1, size, size + 1], [-100, -2, -1, 0, 1, 2], SIZES, extremes]
        return max(min(rng.choice(rng.choice(kinds)), 2**63 - 1), -(2**63))

    def _poked(self, tensor, draw):
        values = tensor.flatten().to(torch.float64 if tensor.is_floating_point() else torch.int64, copy=True)
        count = self._rng.choice([1, 1, 2, 8, None])
        if count is None:
            values[self._rng.randrange(len(values)) :] = draw(values[0].item())
        for _ in range(count or 0):
            index = self._rng.choice([0, -1, *self._rng.choices(range(len(values)), k=6)])
            values[index] = draw(values[index].item())
        return values.to(tensor.dtype).view(tensor.shape)

    def integers(self):
        def is_integer(x):
            return x.numel() and not x.is_floating_point() and not x.is_complex()

        self._change_one(lambda x: self._poked(x, self._integer), is_integer)

    def reals(self):
        self._change_one(
            lambda x: self._poked(x, lambda _: self._rng.choice(REALS)),
            lambda x: x.numel() and x.is_floating_point(),
        )

    def order(self):
        """Shuffles, reverses or shifts all values, or those of one row, which is a column of a table."""
        rng = self._rng

        def disorder(tensor):
            result = tensor.clone(memory_format=torch.contiguous_format)
            part = (rng.choice(result) if result.dim() > 1 and rng.random() < 0.7 else result).view(-1)
            generator = torch.Generator().manual_seed(rng.getrandbits(32))
            shuffled = part[torch.randperm(len(part), generator=generator)]
            part.copy_(
                rng.choice([shuffled, shuffled, part.flip(0), part.roll(1), part + 1, part - 1, part * 2])
            )
            return result

        self._change_one(disorder, lambda x: x.numel() and x.dtype in (torch.int32, torch.int64))

    def noise(self):
        """Random bytes: among them, booleans that are neither 0 nor 1."""

        def scramble(tensor):
            data = bytearray(self._rng.randbytes(tensor.numel() * tensor.element_size()))
            return torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape)

        self._change_one(scramble, torch.numel)

    def shape(self):
        def resize(tensor):
            shape = list(tensor.shape)
            dimension = self._rng.randrange(len(shape))
            n = shape[dimension]
            shape[dimension] = self._rng.choice([0, 1, max(n - 1, 0), n + 1, n // 2, 2 * n])
            return resized(tensor, shape)

        self._change_one(resize, torch.Tensor.dim)

    def _replace_sizes(self, new, places):
        self._change(
            [(box, key) for box, key in places if new.keys() & set(box[key].host.shape)],
            lambda x: resized(x, [new.get(n, n) for n in x.shape]),
        )

    def shapes_alike(self):
        """Changes a size wherever it occurs, which gets past the checks of shapes."""
        old, new = self._rng.choice(self._sizes() or [0]), self._rng.choice(SIZES)
        self._replace_sizes({old: new}, self._places(torch.is_tensor))
        if self._rng.random() < 0.5:  # the longest lengths follow
            vectors = self._places(lambda x: x.dim() == 1 and x.dtype == torch.int64 and old in x)
            self._change(vectors, lambda x: x.masked_fill(x == old, new))

    def hollow(self):
        """Huge sizes in tensors without elements."""
        huge = self._rng.choice(HUGE_SIZES)
        for box, key in self._some(self._places(lambda x: x.dim() > 1)):
            sizes = self._rng.sample(box[key].host.shape, box[key].host.dim())
            others = {n: self._rng.choice([0, n, n, 2**15]) for n in sizes[2:]}
            places = self._rng.choice([[(box, key)], *[self._places(torch.is_tensor)] * 2])
            self._replace_sizes(others | {sizes[0]: huge} | {sizes[1]: 0, 0: 0}, places)

    def rank(self):
        changes = [
            lambda x: x[None],
            lambda x: x[..., None],
            lambda x: x[None, None, None],
            lambda x: x.flatten(),
            lambda x: x[0] if x.dim() and len(x) else x,
            lambda x: x.flatten()[0] if x.numel() else x.new_zeros(()),
            lambda x: x.transpose(0, -1),
        ]
        places = self._places(torch.is_tensor)
        self._change(self._rng.choice([places, *[self._some(places)] * 3]), self._rng.choice(changes))

    def dtype(self):
        """Of one tensor, or of all that share its dtype."""
        new = self._rng.choice(DTYPES * 2 + ODD_DTYPES)
        for box, key in self._some(self._places(lambda x: not x.is_complex())):
            alike = self._places(lambda x, old=box[key].host.dtype: x.dtype == old)
            self._change(self._rng.choice([[(box, key)], alike]), lambda x: x.to(new))

    def device(self):
        for box, key in self._some(self._places(torch.is_tensor)):
            held = box[key]
            others = {"cpu", "meta", *(b[k].device.type for b, k in self._places(torch.is_tensor))}
            box[key] = Held(held.host, torch.device(self._rng.choice(sorted(others - {held.device.type}))))

    def strides(self):
        """Expanded, overlapping or gapped, and at an offset that spoils the alignment."""
        rng = self._rng

        def restride(tensor):
            steps = [rng.choice([0, 1, 2 * n, n + 1, max(n - 1, 0), n]) for n in tensor.contiguous().stride()]
            fits = sum(n * step for n, step in zip(tensor.shape, steps, strict=True)) < MOST_ELEMENTS - 4
            return restrided(tensor, steps, rng.randrange(4)) if fits else tensor

        self._change_one(restride, torch.numel)

    def layout(self):
        """The same values in other memory, so that tables stay valid."""
        rng = self._rng

        def move(tensor):
            order = rng.choice([range(tensor.dim()), rng.sample(range(tensor.dim()), tensor.dim())])
            strides = torch.empty_permuted(tensor.shape, tuple(order), device="meta").stride()
            offset = rng.choice([1, 2, 3])
            memory = torch.zeros(offset + tensor.numel(), dtype=tensor.dtype)
            return memory.as_strided(tensor.shape, strides, offset).copy_(tensor)

        places = self._places(torch.numel)
        self._change(rng.sample(places, min(len(places), rng.choice([1, 3]))), move)

    def alias(self):
        """One tensor in the place of another."""
        places = self._places(torch.is_tensor)
        for (box, key), (other_box, other_key) in zip(self._some(places), self._some(places), strict=True):
            box[key] = other_box[other_key]

    def swap(self):
        """An argument, or one entry of a list, from another call of the operator."""
        for name in self._named("Tensor"):
            own, other = self.arguments[name], self._donor[name]
            if isinstance(own, list) and own and other and self._rng.random() < 0.8:
                index = self._rng.randrange(min(len(own), len(other)))
                own[index] = other[index]
            else:
                self.arguments[name] = list(other) if isinstance(other, list) else other

    def optional(self):
        """Leaves an argument out, or gives one that was left out."""
        for name in self._named("Tensor?"):
            given = [box[key] for box, key in self._some(self._places(torch.is_tensor))]
            self.arguments[name] = given[0] if given and self.arguments[name] is None else None

    def length(self):
        for name in self._named("[]"):
            entries = self.arguments[name] or []
            cut = self._rng.randrange(len(entries) + 1)
            before, after = entries[:cut], entries[cut:]
            options = [[], before, before + after[1:], after + before, entries + after[:1], entries * 2]
            self.arguments[name] = self._rng.choice(options)

    def scalar(self):
        for name in self._named("int", "Int", "float", "bool", "str"):
            self.arguments[name] = self._other(self.arguments[name], self._types[name])

    def _other(self, value, kind):
        rng = self._rng
        if isinstance(value, list):
            index = rng.randrange(len(value) + 1)
            old = value[index] if index < len(value) else [1, 1] if "[][]" in kind else 1
            return [*value[:index], self._other(old, kind.removesuffix("[]")), *value[index + 1 :]]
        if "?" in kind and value is not None and rng.random() < 0.2:
            return None
        if "bool" in kind:
            return not value
        if "str" in kind or "float" in kind:
            return rng.choice(WORDS if "str" in kind else REALS)
        # A SymInt sizes a result, so it is small or cannot be allocated.
        return self._integer(value or 0, [*HUGE_SIZES, 2**63 - 1, -(2**63)] if "SymInt" in kind else EXTREMES)


#: Contents and sizes that agree come up more often, because they get past the checks and into the kernels.
WAYS = [name for name in vars(Damage) if not name.startswith("_")]
WAYS += ["integers", "integers", "integers", "order", "shapes_alike", "shapes_alike", "scalar", "scalar"]


def damaged(schema, calls, rng):
    """One of the calls after one to four changes: their names, and the arguments."""
    damage = Damage(schema, rng.choice(calls), rng.choice(calls), rng)
    ways, wanted = [], rng.choice([1, 1, 2, 2, 3, 4])
    while len(ways) < wanted:
        before = copied(damage.arguments)
        getattr(damage, way := rng.choice(WAYS))()
        if damage.arguments != before:
            ways.append(way)
    return ways, damage.arguments
