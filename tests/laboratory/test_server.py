"""The command, and what its server refuses."""

import http.client
import socket
from urllib.parse import urlsplit

import psutil
import pytest

from tinygrad_rl import rl
from tinygrad_rl.cli import main

UPGRADE = {
    "Upgrade": "websocket",
    "Connection": "Upgrade",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


@pytest.fixture(scope="module")
def port(served):
    with served("-m", "tinygrad_rl", "lab", "--no-browser") as address:
        yield urlsplit(address).port


def status(port, path, headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
    try:
        connection.request("GET", path, headers=headers | (UPGRADE if path == "/socket" else {}))
        return connection.getresponse().status
    finally:
        connection.close()


@pytest.mark.parametrize(("path", "success"), [("/", 200), ("/socket", 101)])
def test_only_its_own_host_and_origin_are_served(port, path, success):
    for host in (f"127.0.0.1:{port}", f"localhost:{port}"):
        assert status(port, path, {"Host": host, "Origin": f"http://{host}"}) == success
    for headers in [
        {"Host": f"example.test:{port}"},
        {"Host": f"example.test:{port}", "Origin": f"http://example.test:{port}"},
        {"Host": f"localhost.example.test:{port}"},
        {"Origin": "http://example.test"},
        {"Origin": f"http://127.0.0.1:{port + 1}"},
        {"Origin": "null"},
    ]:
        assert status(port, path, headers) == 403, headers


def test_no_file_is_served(port):
    for path in ("/pyproject.toml", "/../pyproject.toml", "/front/app.js", "/static/x"):
        assert status(port, path, {}) == 404


def test_it_listens_on_loopback_alone(port):
    sockets = [x for child in psutil.Process().children() for x in child.net_connections()]
    assert [x.laddr.ip for x in sockets if x.status == "LISTEN" and x.laddr.port == port] == [
        "127.0.0.1"
    ]


def test_a_port_that_is_taken_is_reported_in_one_line(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["lab", "--no-browser", "--port", str(taken.getsockname()[1])]) == 2
    assert "Cannot listen on port" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["Pendulum-v1"], "Discrete actions"),
        (["Nowhere-v0"], "Cannot make"),
        (["--save", "run.pdf"], ".html"),
        (["--updates", "5"], "--save"),
        (["--port", "70000"], "70000"),
        (["--checkpoint", "missing"], "missing"),
    ],
)
def test_bad_arguments_are_reported_in_one_line(arguments, reason, capsys):
    assert main(["lab", "--no-browser", *arguments]) == 2
    assert reason in capsys.readouterr().err


def test_a_checkpoint_opens_with_its_own_environment(tmp_path):
    rl.DQN("CartPole-v1", hidden=(4,), jit=False).save(run := tmp_path / "agent.safetensors")
    page = tmp_path / "site" / "run.html"
    assert main(["lab", "--checkpoint", str(run), "--save", str(page), "--updates", "1"]) == 0
    assert '"name": "CartPole-v1"' in page.read_text("utf-8")
