"""Optional dependencies."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import into advice on what to install."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"{feature} needs the extra '{extra}', that is jaxpca[{extra}]. In a clone of jaxpca, "
            f'run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
