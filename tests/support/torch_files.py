"""Writes what torch.save would, without PyTorch. tests/reference checks that PyTorch loads it."""

import struct
import zipfile

import numpy as np

STORAGES = {"float32": "Float", "float16": "Half", "int32": "Int", "int64": "Long", "uint8": "Byte"}
LEGACY_MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


class Raw(bytes):
    """Opcodes that go into a pickle as they are."""


def named(module, name):
    return Raw(f"c{module}\n{name}\n".encode())


def call(module, name, *arguments):
    return Raw(named(module, name) + _opcodes(arguments) + b"R")


def view(key, storage, offset, shape, strides, legacy=False):
    """A tensor within the flat array `storage`, which is saved under `key`."""
    kind = named("torch", STORAGES[storage.dtype.name] + "Storage")
    identity = ("storage", kind, key, "cuda:0", storage.size) + (None,) * legacy
    base = Raw(_opcodes(identity) + b"Q")
    hooks = call("collections", "OrderedDict")
    return call("torch._utils", "_rebuild_tensor_v2", base, offset, shape, strides, False, hooks)


def _opcodes(item):
    if isinstance(item, Raw):
        return item
    if item is None or isinstance(item, bool):
        return {None: b"N", True: b"\x88", False: b"\x89"}[item]
    if isinstance(item, int):
        return b"\x8a\x08" + struct.pack("<q", item)
    if isinstance(item, str):
        return b"X" + struct.pack("<I", len(item.encode())) + item.encode()
    if isinstance(item, dict):
        return b"}(" + b"".join(_opcodes(part) for pair in item.items() for part in pair) + b"u"
    items = b"".join(map(_opcodes, item))
    return b"(" + items + b"t" if isinstance(item, tuple) else b"](" + items + b"e"


def dumps(item):
    return b"\x80\x02" + _opcodes(item) + b"."


def write_zip(path, root, storages, compression=zipfile.ZIP_STORED, byte_order="little"):
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("any name/data.pkl", dumps(root))
        archive.writestr("any name/byteorder", byte_order)
        archive.writestr("any name/version", "3\n")
        for key, storage in storages.items():
            archive.writestr(f"any name/data/{key}", storage.tobytes())
    return path


def write_legacy(path, root, storages):
    machine = {"protocol_version": 1001, "little_endian": True}
    with open(path, "wb") as out:
        for item in (Raw(LEGACY_MAGIC), 1001, machine, root, list(storages)):
            out.write(dumps(item))
        for storage in storages.values():
            out.write(struct.pack("<q", storage.size) + storage.tobytes())
    return path


def save(arrays, path, legacy=False, **options):
    """Saves a state dict of arrays, each in a storage of its own."""
    root, storages = {}, {}
    for number, (name, given) in enumerate(arrays.items()):
        array = np.ascontiguousarray(given)
        strides = tuple(stride // array.itemsize for stride in array.strides)
        storages[str(number)] = array
        root[name] = view(str(number), array, 0, array.shape, strides, legacy)
    return (write_legacy if legacy else write_zip)(path, root, storages, **options)
