import pytest
from support import SMOLLM2, Server


@pytest.fixture(scope="session")
def smollm2():
    with Server(SMOLLM2, "--context=1024", "--max-sequences=4") as server:
        yield server
