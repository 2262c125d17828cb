"""Flower's node IDs, which are large and random, as the client numbers that index a defense's history."""

import time

from flwr.serverapp import Grid

from fedtd_fast import seeds
from fedtd_fast.flower.replies import log

SECONDS_BETWEEN_LOOKS = 1


class Roster:
    """Nodes are numbered as they appear, and by ID among those that appear together. A number is never reused."""

    def __init__(self, at_start: int, capacity: int) -> None:
        self.numbers: dict[int, int] = {}
        self._at_start, self._capacity = at_start, capacity
        self._turned_away: set[int] = set()

    def draw(self, grid: Grid, count: int, seed: int, round: int) -> list[int]:
        """Up to `count` connected nodes, by ascending number. With everyone connected it is the simulator's draw."""
        nodes = self._connected(grid)
        if len(nodes) <= count:
            return nodes
        chosen = seeds.numpy_rng(seed, "participants", round).choice(len(nodes), count, replace=False)
        return [nodes[position] for position in sorted(chosen)]

    def _connected(self, grid: Grid) -> list[int]:
        """Waits for all clients before the first round. After that one is enough, so that a death stalls nothing."""
        needed, last = 1 if self.numbers else self._at_start, None
        while True:
            online = set(grid.get_node_ids())
            if self.numbers or len(online) >= needed:
                self._admit(online)
                online &= self.numbers.keys()
            if len(online) >= needed:
                return sorted(online, key=self.numbers.__getitem__)
            if len(online) != last:
                log.info("Waiting for nodes: %d of %d are connected.", last := len(online), needed)
            time.sleep(SECONDS_BETWEEN_LOOKS)

    def _admit(self, online: set[int]) -> None:
        for node in sorted(online - self.numbers.keys() - self._turned_away):
            if len(self.numbers) < self._capacity:
                self.numbers[node] = len(self.numbers)
            else:
                self._turned_away.add(node)
                log.warning("Node %d takes no part: max_clients is %d, and all are taken.", node, self._capacity)
