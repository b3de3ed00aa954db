"""The library's unpackers and quantisers, on arrays of rows."""

import subprocess

import numpy as np

from support.program import probe


def _convert(action, type_name, columns, data):
    command = [probe("rows"), action, type_name, str(columns)]
    return subprocess.run(command, input=data.tobytes(), capture_output=True, check=True).stdout


def unpack(type_name, columns, stored):
    output = _convert("unpack", type_name, columns, stored)
    return np.frombuffer(output, np.float32).reshape(-1, columns)


def quantize(type_name, values):
    output = _convert("quantize", type_name, values.shape[1], values.astype(np.float32))
    return np.frombuffer(output, np.uint8).reshape(len(values), -1)
