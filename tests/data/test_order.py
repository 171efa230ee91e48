from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ossdg_components.data.order import BatchOrder


def build_order(labels, domains=None, batch_size=8, **options):
    domains = torch.tensor(domains or [0] * len(labels))
    return BatchOrder(torch.tensor(labels), domains, 0, batch_size, 0, **options)


@given(st.lists(st.integers(0, 50), min_size=1, max_size=6))
def test_batch_depends_on_the_step_alone(steps):
    labels = [0, 1, 2] * 7
    order = build_order(labels)
    for step in steps:
        assert order.get_source_indices(step) == build_order(labels).get_source_indices(step)


def test_unbalanced_ranks_cover_each_epoch_exactly_once():
    orders = [build_order([0] * 20 + [1] * 4, balanced=False, rank=r, world_size=2) for r in (0, 1)]
    indices = [i for step in range(3) for order in orders for i in order.get_source_indices(step)]
    assert sorted(indices) == list(range(24))


def test_balanced_order_samples_a_rare_class_as_often_as_a_common_one():
    labels = [0] * 130 + [1] * 6
    indices = [i for step in range(40) for i in build_order(labels).get_source_indices(step)]
    assert Counter(labels[index] for index in indices) == {0: 160, 1: 160}
    assert set(indices) == set(range(136))


@pytest.mark.parametrize("balanced", [False, True])
def test_every_ranks_batch_draws_on_every_domain(balanced):
    domains = [0] * 100 + [1] * 2 + [2] * 10
    for rank in range(2):
        order = build_order([0, 1] * 56, domains, balanced=balanced, rank=rank, world_size=2)
        for step in range(10):
            assert {domains[index] for index in order.get_source_indices(step)} == {0, 1, 2}


def test_batch_of_each_rank_contains_known_and_unknown_images():
    labels = [-1] + [0] * 83
    for rank in range(2):
        order = build_order(labels, batch_size=4, rank=rank, world_size=2)
        for step in range(5):
            assert sorted(labels[index] for index in order.get_source_indices(step)) == [-1, 0]
