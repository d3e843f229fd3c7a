"""How many tokens the models were given while they could save some, and how many they ran."""

from collections import Counter

tokens: Counter[str] = Counter()


def share_saved(since: Counter[str]) -> float | None:
    counted = tokens - since
    return 1 - counted["run"] / counted["given"] if counted["given"] else None
