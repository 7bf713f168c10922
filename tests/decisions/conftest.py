import pytest

import coteach


@pytest.fixture
def audit(tiny):
    def audit_data(data, out=None, **options):
        return coteach.audit(data, out, **tiny, readouts="output", **options)

    return audit_data
