import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.learning.models import Steps


@pytest.fixture
def steps():
    counter = Steps()
    with register_optimizer_step_pre_hook(counter):
        yield counter
