"""What happens to model files: cut downloads, bad disks, and converters that write the wrong thing."""

import math

import numpy as np

import llamavision as lv
from llamavision._gguf.header import read_header
from tests.tiny import FAMILIES, build_family

_VALUES = [
    0,
    1,
    2,
    3,
    33,
    10**6,
    2**32 - 1,
    -1,
    0.0,
    -1.5,
    math.nan,
    math.inf,
    True,
    False,
    "",
    "x",
    [0],
    [1.5],
]


def _drop_key(file, random):
    del file.metadata[key := random.choice([key for key in file.metadata if key != "general.architecture"])]
    return key


def _change_key(file, random):
    value = file.metadata[
        key := random.choice([key for key in file.metadata if key != "general.architecture"])
    ]
    if isinstance(value, list):
        alike = [value[1:] or value, value + value[:1], value[::-1], [value[0]] * len(value)]
    else:
        alike = [other for other in _VALUES if type(other) is type(value)] or [type(value)(9)]
    file.metadata[key] = random.choice(alike if random.random() < 0.7 else _VALUES)
    return f"{key} = {file.metadata[key]!r:.40}"


def _drop_tensor(file, random):
    del file.tensors[name := random.choice(list(file.tensors))]
    return name


def _change_tensor(file, random):
    values = file.tensors[name := random.choice(list(file.tensors))]
    changes = {
        "shorter": values[1:] if len(values) > 1 else values,
        "narrower": values[..., 1:],
        "doubled": np.concatenate([values, values]),
        "turned": values.T,
        "flat": values.ravel(),
        "halved in precision": values.astype(np.float16),
        "not a number": values * math.nan,
        "vast": values.astype(np.float32) * 1e30,
        "zero": values * 0,
    }
    how = random.choice(list(changes))
    file.tensors[name] = np.ascontiguousarray(changes[how])
    return f"{name} {how}"


def _cut(data, header, random):
    del data[
        (end := random.choice([random.randrange(header), random.randrange(len(data)), len(data) - 40])) :
    ]
    return f"at {end}"


def _flip_bit(data, header, random):
    # The settings lie at the header's two ends, with the vocabulary between.
    at = random.choice([random.randrange(header), header - 1 - random.randrange(min(header, 2500))])
    data[at] ^= (bit := 1 << random.randrange(8))
    return f"{bit} at {at}, after {bytes(data[max(0, at - 50) : at])}"


def _overwrite_block(data, header, random):
    at, size = random.randrange(len(data) - 512), 512
    data[at : at + size] = random.choice([bytes(size), random.randbytes(size)])
    return f"at {at}"


_BEFORE_WRITING = [_drop_key, _change_key, _change_key, _drop_tensor, _change_tensor, _change_tensor]
_AFTER_WRITING = [_cut, _flip_bit, _flip_bit, _overwrite_block]


def damaged_files(folder, random):
    """Writes a pair with one fault, and returns it with a description."""
    family, dtype = random.choice(list(FAMILIES)), random.choice(["F32", "F16", "Q8_0"])
    halves = [half for half in build_family(family) if half]
    paths = [folder / name for name in ("model.gguf", "mmproj.gguf")[: len(halves)]]
    index, harm = random.randrange(len(halves)), random.choice([*_BEFORE_WRITING, *_AFTER_WRITING, None])
    if harm is None:
        what = random.choice([name for name, (*_, projector) in FAMILIES.items() if projector])
        halves[1:], paths[1:] = build_family(what)[1:], [folder / "mmproj.gguf"]
    elif harm in _BEFORE_WRITING:
        what = harm(halves[index], random)
    for half, path in zip(halves, paths, strict=True):
        path.unlink(missing_ok=True)
        with np.errstate(all="ignore"):
            half.write(path, dtype)
    if harm in _AFTER_WRITING:
        data = bytearray(paths[index].read_bytes())
        what = harm(data, read_header(paths[index]).data_start, random)
        paths[index].write_bytes(data)
    fault = f"{paths[index].name} {harm.__name__}" if harm else "with the projector of"
    return lv.ModelFiles(*paths), f"{family} {dtype} {fault} {what}"
