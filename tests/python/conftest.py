import pytest
from workers import Workers, WorkersUnderRun


def keep_alive(kind):
    pools = {n: kind(n) for n in (1, 2, 3)}
    yield pools.__getitem__
    for pool in pools.values():
        pool.stop()


@pytest.fixture(scope="session")
def ranks():
    """ranks(2).run(function, ...) calls a function on two ranks that czero has connected."""
    yield from keep_alive(Workers)


@pytest.fixture(scope="session")
def run_ranks():
    """Like `ranks`, in the environment of `czero run`."""
    yield from keep_alive(WorkersUnderRun)
