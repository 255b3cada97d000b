import pytest
from conformance.running import Shared


@pytest.fixture(scope="session")
def shared(tmp_path_factory, request):
    own = tmp_path_factory.getbasetemp()
    return Shared((own.parent if hasattr(request.config, "workerinput") else own) / "conformance")
