"""Which optimiser graph clients get when none is named."""

import pytest

from fedtd_fast.config import Config
from fedtd_fast.tasks.graphs.nodes import NodeTask


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "adamw-kept"),
        ({"clients": 100, "memory_budget": "1MB"}, "adamw-kept"),
        ({"clients": 101}, "adamw"),
        ({"protocol": "paper"}, "adam"),
        ({"train.optimizer": "adamw"}, "adamw"),
    ],
)
def test_it_follows_the_options_alone(options, expected):
    settings = NodeTask.train_settings(Config.from_options(options))
    assert settings.schedule(5).optimizer == settings.optimizer == expected
