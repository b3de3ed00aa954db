import functools

import pytest
from support.hungry import WRITERS


@pytest.fixture(scope="session")
def hungry(tmp_path_factory):
    """Gives the model of one of the kinds in support.hungry.WRITERS."""
    folder = tmp_path_factory.mktemp("hungry")
    return functools.cache(lambda kind: WRITERS[kind](folder / f"{kind}.gguf"))
