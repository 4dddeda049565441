import pytest
from torch import distributed

from ppotune import InputError
from ppotune.distributed import comm


def test_host_names_that_do_not_resolve_get_the_remedy(monkeypatch):
    def refuse(**_):
        raise RuntimeError("Gloo connectFullMesh failed with Connection refused")

    monkeypatch.setattr(distributed, "new_group", refuse)
    with pytest.raises(InputError, match=r"connectFullMesh.*GLOO_SOCKET_IFNAME"):
        comm._side_group(object())
