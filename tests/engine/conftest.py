import pytest

from tests.plans import in_one_program


@pytest.fixture(autouse=True)
def _whole_plans():
    """These tests are of a plan with its repair. `tests/host` has the stages called one by one."""
    with in_one_program():
        yield
