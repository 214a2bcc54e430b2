from tests.durable.conftest import site  # noqa: F401
