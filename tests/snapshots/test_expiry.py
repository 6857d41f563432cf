"""Expiry on random trees of blocks."""

import random
from types import SimpleNamespace

import pytest

from puna.snapshots.blocks import expired


@pytest.mark.parametrize("seed", range(20))
def test_a_block_expires_unless_a_pinned_or_recent_prompt_builds_on_it(seed):
    dice, items = random.Random(seed), {}
    for name in map(str, range(40)):
        block = SimpleNamespace(name=name, parent=dice.choice(["root", *items]), seconds=1, size=1)
        items[name] = SimpleNamespace(
            block=block, used_at=dice.random(), is_pinned=dice.random() < 0.1
        )
    needed = set()
    for name in [name for name, item in items.items() if item.is_pinned or item.used_at >= 0.8]:
        item = items[name]
        while item:
            needed.add(item.block.name)
            item = items.get(item.block.parent)
    assert {item.block.name for item in expired(items.values(), 0.8)} == items.keys() - needed
