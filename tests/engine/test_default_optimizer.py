"""Which optimiser graph clients get when none is named."""

import pytest

from fedtd_fast.config import Config
from fedtd_fast.tasks.graphs.choices import choose_schedule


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
    schedule, settings = choose_schedule(Config.from_options(options))
    assert schedule.optimizer == settings.optimizer == expected
