"""Tests of the evaluation of an AND-OR graph, against a naive fixed-point iteration."""

import random
from itertools import pairwise

from ledger.lineage_graph import LineageEvaluator, Node


def compute_usable(derivations, rejected):
    usable = set()
    for _ in derivations:
        usable |= {
            node
            for node, alternatives in derivations.items()
            if node not in rejected
            and (not alternatives or any(usable.issuperset(parents) for parents in alternatives))
        }
    return usable


def test_random_graphs_with_cycles_agree_with_the_fixed_point():
    rng, nodes = random.Random(0), [Node("component", str(index)) for index in range(12)]
    for _ in range(500):
        derivations = {node: [] for node in nodes}
        for index, node in enumerate(nodes[3:], 3):
            # The first derivation has only earlier parents, as in a ledger. A later one can close a cycle.
            derivations[node].append(rng.sample(nodes[:index], rng.randint(1, 2)))
            derivations[node] += [rng.sample(nodes, rng.randint(1, 2)) for _ in range(rng.randint(0, 2))]
        rejected = {node: f"cause {node.digest}" for node in rng.sample(nodes, 2)}
        evaluator = LineageEvaluator(derivations.get, rejected.get)
        usable = {node for node in rng.sample(nodes, len(nodes)) if evaluator.find_cause(node) is None}
        assert usable == compute_usable(derivations, rejected)


def test_chain_longer_than_recursion_limit_is_evaluated():
    nodes = [Node("component", str(index)) for index in range(5000)]
    derivations = {nodes[0]: []} | {child: [[parent]] for parent, child in pairwise(nodes)}
    assert LineageEvaluator(derivations.get, {nodes[0]: "refused"}.get).find_cause(nodes[-1]) == "refused"
