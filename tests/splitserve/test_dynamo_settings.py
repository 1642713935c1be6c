from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.config.deployment import Network
from splitserve.errors import BadInput
from splitserve.runtime.dynamo_settings import dynamo_environment

ETCD = "http://127.0.0.1:2379"


def test_one_machine_stays_on_loopback_and_needs_no_service():
    settings = dynamo_environment(Network(), Path("/state"))
    assert {value for name, value in settings.items() if name.endswith("_HOST")} == {
        "127.0.0.1",
        "lo",
    }
    assert (settings["DYN_DISCOVERY_BACKEND"], settings["DYN_FILE_KV"]) == ("file", "/state")
    assert "NATS_SERVER" not in settings


def test_between_machines_the_user_may_choose_what_carries_the_kv(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "mlx5_3:1")
    joined = Network(etcd=ETCD, advertise="127.0.0.1")
    assert dynamo_environment(joined, Path())["UCX_NET_DEVICES"] == "mlx5_3:1"
    assert dynamo_environment(Network(), Path())["UCX_NET_DEVICES"] == "lo"


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (Network(etcd="127.0.0.1:2379"), "write it like http://"),
        (Network(etcd=f"{ETCD},http://127.0.0.1:99999"), "write it like http://"),
        (Network(nats="http://127.0.0.1:4222"), "write it like nats://"),
        (Network(nats="nats://me:hunter2@127.0.0.1:4222"), "NATS_AUTH_PASSWORD"),
        (Network(request_plane="nats"), "needs its server"),
        (Network(etcd="http://192.0.2.1:2379"), "give --advertise"),
        (Network(advertise="127.0.0.1"), "by --etcd"),
        (Network(etcd=ETCD, advertise="0.0.0.0"), "no interface"),
    ],
)
def test_a_network_that_cannot_work_is_refused_with_the_cause(network, message):
    with pytest.raises(BadInput, match=message) as refusal:
        dynamo_environment(network, Path())
    assert "hunter2" not in str(refusal.value)


@given(st.text(alphabet="htp:/[]127.0,@ é\0"))
def test_any_url_is_taken_or_refused_without_a_crash(text):
    try:
        settings = dynamo_environment(Network(etcd=f"http://{text}"), Path())
    except BadInput as error:
        assert "--etcd" in str(error)
    else:
        assert settings["ETCD_ENDPOINTS"] == f"http://{text}"
