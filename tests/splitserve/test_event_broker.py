"""KV events hold prompts, so the broker serves no other user."""

import os
import subprocess
import sys

import pytest

from splitserve.config.deployment import Network
from splitserve.runtime.event_broker import BROKER_VARIABLE, broker_url

_BROKER = """
import sys
from splitserve.runtime.event_broker import start_event_broker
start_event_broker()
sys.stdin.read()
"""
_IS_GREETED = """
import os, socket, sys, time
os.setuid(int(sys.argv[2]))
while (client := socket.socket(socket.AF_UNIX)).connect_ex("\\0" + sys.argv[1]):
    time.sleep(0.05)
print(bool(client.recv(1)))
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_another_user_is_turned_away(tmp_path):
    url = broker_url(Network(), tmp_path)
    command, environment = [sys.executable, "-c"], os.environ | {BROKER_VARIABLE: url}
    with subprocess.Popen([*command, _BROKER], env=environment, stdin=subprocess.PIPE):
        asking = [*command, _IS_GREETED, url.rpartition("@")[2]]
        answers = [subprocess.check_output([*asking, uid], timeout=60) for uid in ("0", "65534")]
    assert answers == [b"True\n", b"False\n"]
