import os
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from nccl_tuner import InvalidInputError, UnavailableError
from nccl_tuner.transport import Transport


class Echo(BaseHTTPRequestHandler):
    """Answers with the path, under the next of the server's `statuses`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.callers.append(self.client_address)
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", str(len(self.path)))
        self.end_headers()
        self.wfile.write(self.path.encode())
        self.close_connection = self.path.endswith("/hang-up")

    def log_message(self, *_):
        pass


class EchoServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Echo)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.callers = []
        self.statuses = []
        self.hung_up = threading.Event()

    def shutdown_request(self, request):
        super().shutdown_request(request)
        self.hung_up.set()


@contextmanager
def echoing(tls=None):
    with EchoServer(tls) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    path = tmp_path_factory.mktemp("tls") / "server.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    key = path.with_suffix(".key")
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", path], check=True, capture_output=True)
    return path


@pytest.fixture
def tls(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    return context


@pytest.fixture(params=["http", "https"])
def server(request, monkeypatch):
    tls = None
    if request.param == "https":
        tls = request.getfixturevalue("tls")
        monkeypatch.setenv("SSL_CERT_FILE", str(request.getfixturevalue("certificate")))
    with echoing(tls) as server:
        yield server


def connect(url, timeout=30, retries=0):
    return closing(Transport(url, timeout, retries))


def get(transport, path="/"):
    return transport.request("GET", path, None, {})


def test_requests_go_under_the_prefix_and_share_a_connection(server):
    with connect(server.url + "/team a/tuner") as transport:
        assert [get(transport, "/v1?a=1").body for _ in range(3)] == [b"/team%20a/tuner/v1?a=1"] * 3
    assert len(set(server.callers)) == 1


def test_a_connection_that_the_server_has_closed_costs_no_retry(server):
    with connect(server.url, retries=0) as transport:
        get(transport, "/hang-up")
        assert server.hung_up.wait(30)
        assert get(transport, "/again").body == b"/again"
    assert len(set(server.callers)) == len(server.callers) == 2


def test_threads_get_their_own_answers(server):
    paths = [f"/{number}" for number in range(200)]
    with connect(server.url) as transport, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda path: get(transport, path).body.decode(), paths)) == paths
    assert len(set(server.callers)) <= 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_leaves_its_parents_connection_alone(server):
    program = """if True:
        import os, sys
        from nccl_tuner.transport import Transport

        transport = Transport(sys.argv[1], timeout=30, retries=0)
        transport.request("GET", "/before", None, {})
        if os.fork() == 0:
            transport.request("GET", "/child", None, {})
            sys.exit()
        os.wait()
        transport.request("GET", "/after", None, {})
    """
    subprocess.run([sys.executable, "-c", program, server.url], check=True, timeout=60)
    before, child, after = server.callers
    assert before == after != child


@pytest.mark.parametrize(
    ("statuses", "retries", "status", "attempts"),
    [([502, 503, 504], 3, 200, 4), ([503, 503], 1, 503, 2), ([503], 0, 503, 1), ([500], 3, 500, 1), ([307], 3, 307, 1)],
)
def test_only_502_503_and_504_are_sent_again(statuses, retries, status, attempts):
    with echoing() as server, connect(server.url, retries=retries) as transport:
        server.statuses += statuses
        assert (get(transport).status, len(server.callers)) == (status, attempts)


def test_pauses_double_up_to_the_timeout(monkeypatch):
    pauses = []
    monkeypatch.setattr("nccl_tuner.transport.time.sleep", pauses.append)
    with echoing() as server, connect(server.url, timeout=10, retries=8) as transport:
        server.statuses += [503] * 9
        get(transport)
    assert pauses == pytest.approx([0.25, 0.45, 0.85, 1.65, 3.25, 6.45, 10], abs=0.05)


def test_an_untrusted_certificate_is_refused(tls):
    with echoing(tls) as server, connect(server.url) as transport, pytest.raises(UnavailableError, match="CERTIFICATE"):
        get(transport)
    assert not server.callers


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_server_that_says_nothing_times_out(scheme):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"{scheme}://127.0.0.1:{silent.getsockname()[1]}"
        with connect(url, timeout=0.05) as transport, pytest.raises(UnavailableError, match="timed out"):
            get(transport)


def test_a_refusal_is_read_though_the_body_could_not_all_be_sent():
    with echoing() as server, connect(server.url) as transport:
        assert transport.request("POST", "/", bytes(2**25), {}).status == 501


@pytest.mark.parametrize("url", ["http://", "http://127.0.0.1:port", "http://127.0.0.1:99999", "http://[::1"])
def test_a_malformed_url_is_named(url):
    with connect(url) as transport, pytest.raises(InvalidInputError, match="not a valid URL"):
        get(transport)
