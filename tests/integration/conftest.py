from tests.integration.rights import restricted  # noqa: F401
from tests.support.fleet import fleet  # noqa: F401
