import os
import socket
import sys

import pytest

from nblaunch.backends.warm import pool
from tests.forkserver.starts import linux_only

pytestmark = linux_only


@pytest.fixture
def start(folder, monkeypatch):
    """Starts stand-ins, whose sockets listen until the test is over."""
    listeners = []
    create = socket.create_server

    def create_and_keep(*args, **keywords):
        listeners.append((listener := create(*args, **keywords)).dup())
        return listener

    def start(name):
        path = pool.start(folder, sys.executable, {"NAME": name}, main="this")
        os.utime(path, (len(listeners) + 1,) * 2)
        return path

    monkeypatch.setattr(socket, "create_server", create_and_keep)
    start.listeners = listeners
    yield start
    for listener in listeners:
        listener.close()


@pytest.mark.parametrize(("gigabytes", "kept"), [(1, "f"), (2, "f"), (4, "fe"), (64, "fedc")])
def test_the_forkservers_that_were_used_last_are_kept_as_memory_allows(
    start, folder, monkeypatch, gigabytes, kept
):
    monkeypatch.setattr(pool, "memory_limit", lambda: gigabytes << 30)
    paths = {name: start(name) for name in "abcdef"}
    assert pool.sockets(folder, sys.executable) == [paths[name] for name in kept]


def test_one_environment_gets_one_forkserver(start, folder):
    assert start("a") == start("a")
    assert len(start.listeners) == 1
    assert pool.sockets(folder, "/another/python") == []
