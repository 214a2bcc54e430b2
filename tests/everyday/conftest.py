from tests.faults.conftest import health, scene  # noqa: F401
from tests.support.fleet import fleet  # noqa: F401
