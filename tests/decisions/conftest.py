import pytest
from support import write_class_directories

import coteach


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_class_directories(tmp_path / "data", per_class=12)
    return tmp_path / "data"


@pytest.fixture
def audit(tiny):
    def audit_data(data, out=None, **options):
        return coteach.audit(data, out, **tiny, readouts="output", **options)

    return audit_data
