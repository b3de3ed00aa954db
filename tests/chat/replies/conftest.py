import pytest
from support.replies import Replies, write_vocabulary


@pytest.fixture(scope="package")
def replies(tmp_path_factory):
    """Its markers are special tokens."""
    with Replies(write_vocabulary(tmp_path_factory.mktemp("special"))) as driver:
        yield driver


@pytest.fixture(scope="package")
def plain_replies(tmp_path_factory):
    """Its markers are ordinary added tokens, as Qwen's are."""
    path = write_vocabulary(tmp_path_factory.mktemp("plain"), special_markers=False)
    with Replies(path) as driver:
        yield driver
