import torch
from torch import nn
from torch.testing import assert_close

from ossdg_components.training.runs.parts import build_part, describe_part


def test_module_that_occurs_twice_in_a_head_is_rebuilt_twice():
    activation = nn.ReLU()
    head = nn.Sequential(nn.Linear(4, 8), activation, nn.Linear(8, 8), activation, nn.Linear(8, 2))
    rebuilt = build_part(describe_part(head), [])
    rebuilt.load_state_dict(head.state_dict())
    assert_close(rebuilt(features := torch.randn(5, 4)), head(features))
