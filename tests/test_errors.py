import sys

import pytest

from cs_scaling.errors import InputError, import_extra


def test_a_missing_extra_is_named_by_its_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(InputError, match="This needs obstore, which comes with the 'buckets' extra"):
        import_extra("obstore.store", "buckets")
