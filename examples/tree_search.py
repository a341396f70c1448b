"""Chooses three indexes for a database by Monte Carlo tree search. Each node of the tree is a snapshot."""

import math
import random
from dataclasses import dataclass, field

from stockade import Sandbox, Snapshot

ROLLOUTS, DEPTH = 64, 3
INDEXES = ["customer", "day", "product", "region", "price", "region, day", "product, price"]
SET_UP = """
import contextlib, random, sqlite3

def connect():
    return contextlib.closing(sqlite3.connect("shop.db", isolation_level=None))

draw = random.Random(0).randrange
with connect() as db:
    db.executescript("CREATE TABLE sales (customer, day, product, region, price); BEGIN")
    rows = ((draw(900), draw(365), draw(40), draw(5), draw(500)) for _ in range(10_000))
    db.executemany("INSERT INTO sales VALUES (?, ?, ?, ?, ?)", rows)
    db.execute("COMMIT")
queries = ["customer = 7", "region = 2 AND day = 100", "product = 3 AND price < 20"]
built = []

def add_index(columns):
    built.append(columns)
    with connect() as db:
        db.execute(f"CREATE INDEX index_{len(built)} ON sales ({columns})")

def cost():
    steps = []
    with connect() as db:
        db.set_progress_handler(lambda: steps.append(1), 10)
        for condition in queries:
            db.execute(f"SELECT sum(price) FROM sales WHERE {condition}").fetchall()
    return 10 * len(steps)
"""


@dataclass
class Node:
    snapshot: Snapshot
    indexes: list[str]
    children: list["Node"] = field(default_factory=list)
    visits: int = 0
    reward: float = 0

    def unused(self) -> list[str]:
        return [each for each in INDEXES if each not in self.indexes] if len(self.indexes) < DEPTH else []

    def most_promising(self) -> "Node":
        """By UCB1."""
        spread = 0.2 * math.log(self.visits)
        return max(self.children, key=lambda each: each.reward / each.visits + math.sqrt(spread / each.visits))


def run(box: Sandbox, code: str) -> str:
    result = box.run_code(code)
    if result.error:
        raise SystemExit(str(result))
    return result.text


def rollout(root: Node, first_cost: int, chance: random.Random) -> tuple[int, list[str]]:
    path = [node := root]
    while node.children and len(node.children) == len(node.unused()):
        path.append(node := node.most_promising())
    with Sandbox(snapshot=node.snapshot) as box:
        if untried := node.unused()[len(node.children) :]:
            run(box, f"add_index({untried[0]!r})")
            node.children.append(Node(box.snapshot(), [*node.indexes, untried[0]]))
            path.append(node := node.children[-1])
        rest = chance.sample(node.unused(), DEPTH - len(node.indexes))
        cost = int(run(box, f"for each in {rest}: add_index(each)\ncost()"))
    for each in path:
        each.visits += 1
        each.reward += 1 - math.log(cost) / math.log(first_cost)
    return cost, sorted([*node.indexes, *rest])


with Sandbox() as prepared:
    first_cost = int(run(prepared, SET_UP + "cost()"))
    root = Node(prepared.snapshot(), [])

chance = random.Random(0)
cost, indexes = min(rollout(root, first_cost, chance) for _ in range(ROLLOUTS))
print(f"{root.visits} rollouts took the queries from {first_cost} steps to {cost}.")
print("Best indexes:", "; ".join(indexes))
