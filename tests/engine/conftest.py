import contextlib

import pytest

from tests.plans import in_one_program


@pytest.fixture(autouse=True)
def _compiled(request):
    """These tests are of the compiled engine, unless they choose an implementation."""
    chooses = "implementation" in request.fixturenames
    with contextlib.nullcontext() if chooses else in_one_program():
        yield
