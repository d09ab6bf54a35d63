"""An environment in TRL's shape. The stock of each item can be known only by calling a tool."""

import random
import re


class Warehouse:
    """One episode's object. Its public methods are the model's tools."""

    def reset(self, item: str, **row: object) -> None:
        self._item = item
        self.count = random.randrange(10, 100)

    def stock(self, item: str) -> int:
        """Says how many of an item are in stock.

        Args:
            item: The item's name.
        """
        if self._item.rstrip("s") not in item.lower():
            raise ValueError(f"no item is called {item}")
        return self.count


def gives_the_count(environments: list[Warehouse], completions: list[list[dict]], **columns: object) -> list[float]:
    """Rewards a last reply whose only number is the item's stock."""
    rewards = []
    for warehouse, turns in zip(environments, completions, strict=True):
        last = turns[-1]
        numbers = set(re.findall(r"\d+", last["content"])) if last["role"] == "assistant" else set()
        rewards.append(float(numbers == {str(warehouse.count)}))
    return rewards
