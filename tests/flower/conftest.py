"""A Flower grid in this process."""

import os

import pytest

# Flower reads the first of these as it is imported.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")


class Grid:
    """`apps` maps each connected node's ID to a function from a message to its reply, or to None for no reply."""

    def __init__(self, apps):
        self.apps = apps

    def get_node_ids(self):
        return list(self.apps)

    def send_and_receive(self, messages, *, timeout=None):
        replies = [self.apps[message.metadata.dst_node_id](message) for message in messages]
        # Replies come in no particular order.
        return [reply for reply in reversed(replies) if reply is not None]


@pytest.fixture
def grid(monkeypatch):
    from flwr.supercore.task_identity import TaskIdentity

    # Flower's runtime sets these before an app may make a message.
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    return Grid
