"""koordui and the real kubectl read the same kubeconfig, and ask a real API server who they are."""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import yaml
from django.test import override_settings

from koordui.cluster import credentials, exec_plugin, kubeconfig
from koordui.cluster.client import KubeconfigConnection
from koordui.cluster.connection import ApiError
from koordui.core.problems import Invalid
from koordui.sandbox import controlplane, programs
from tests.cluster.servers import (
    LOGIN_IN_URL,
    Frontend,
    HttpProxy,
    Issued,
    LoopbackServer,
    QuietHandler,
    SocksProxy,
    encoded,
)
from tests.stack import eventually

V1 = "client.authentication.k8s.io/v1"
HOST = "api.localhost"
"""The API server shows a certificate from an intermediate authority under this name."""
ROOT = Issued("root", authority=True)
INTERMEDIATE = Issued("intermediate", ROOT, authority=True)
SERVER = Issued("server", INTERMEDIATE, host=HOST)
CAROL, DAVE = Issued("carol", ROOT), Issued("dave", ROOT)
ADMIN, ALICE, BOB = (f"s3cret-of-{name}" for name in ("admin", "alice", "bob"))
FILES = {
    "root.crt": ROOT.pem,
    "server.crt": SERVER.pem + INTERMEDIATE.pem,
    "server.key": SERVER.key,
    "carol.crt": CAROL.pem,
    "carol.key": CAROL.key,
    "bob.token": f"{BOB}\n",
    "empty": "",
}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plane")
    users = f"{ADMIN},admin,admin,system:masters\n{ALICE},alice,1\n{BOB},bob,2\n"
    for name, content in (FILES | {"tokens.csv": users}).items():
        (folder / name).write_text(content)
    added = {"client-ca-file": folder / "root.crt", "tls-sni-cert-key": f"{folder}/server.crt,{folder}/server.key"}
    usual = controlplane._flags
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(controlplane, "_flags", lambda flags: usual(flags | added if "secure-port" in flags else flags))
        with controlplane.ControlPlane(folder, without=controlplane.CUSTOM_RESOURCES) as plane:
            yield plane


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr(credentials, "_sources", {})
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name == "KUBERNETES_SERVICE_HOST":
            monkeypatch.delenv(name)


@pytest.fixture
def write(plane, tmp_path):
    """Writes a kubeconfig, with the files that it may name next to it. A field that is None is left out."""

    def write(user, cluster=(), name="main", folder="first", current=True):
        (folder := tmp_path / folder).mkdir(exist_ok=True)
        for file, content in FILES.items():
            (folder / file).write_text(content)
        server = {"server": f"https://127.0.0.1:{plane.api_server.port}", "tls-server-name": HOST}
        cluster = server | {"certificate-authority": "root.crt"} | dict(cluster)
        config = {
            "current-context": name if current else "",
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": name, "cluster": {key: value for key, value in cluster.items() if value}}],
            "users": [{"name": name, "user": user}],
        }
        (folder / "config").write_text(yaml.safe_dump(config))
        return folder / "config"

    return write


def connect(*files):
    with override_settings(KUBECONFIG=os.pathsep.join(map(str, files)), CONTEXTS=[]):
        return KubeconfigConnection(*kubeconfig.contexts())


def whoami(connection):
    path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
    with connection.open("POST", path, b"{}", "application/json") as response:
        return json.loads(response.data)["status"]["userInfo"]


def kubectl(*files):
    home = next(file for file in files if file).parent
    environment = os.environ | {"KUBECONFIG": os.pathsep.join(map(str, files)), "HOME": str(home)}
    command = [programs.find("kubectl"), "auth", "whoami", "-o=json"]
    return subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def agreed(*files):
    result = kubectl(*files)
    assert result.returncode == 0, result.stderr
    user = whoami(connect(*files))
    assert user == json.loads(result.stdout)["status"]["userInfo"]
    return user


def failure(*files):
    with pytest.raises((ApiError, Invalid)) as caught:
        whoami(connect(*files))
    assert "s3cret" not in str(caught.value)
    return str(caught.value)


def refused_by_both(*files):
    assert kubectl(*files).returncode
    return failure(*files)


def test_the_first_file_wins_and_others_may_be_empty_missing_or_repeated(write, tmp_path):
    staging, prod = write({"token": ALICE}, name="staging"), write({"token": BOB}, name="prod", folder="second")
    assert agreed(staging.with_name("empty"), "", tmp_path / "none", staging, prod, staging)["username"] == "alice"
    assert agreed(prod, staging)["username"] == "bob"


def test_entries_are_not_merged_and_paths_are_relative_to_their_own_file(write):
    first = write({"tokenFile": "bob.token"}, current=False)
    second = write({"token": ADMIN, "as": "eve"}, folder="second")
    for name in FILES:
        second.with_name(name).unlink()
    assert agreed(first, second)["username"] == "bob"


def test_a_repeated_key_counts_as_its_last_value_and_a_repeated_name_is_refused(write):
    file = write({"token": ALICE})
    text = file.read_text()
    file.write_text(f"current-context: other\npreferences: null\n{text}")
    assert agreed(file)["username"] == "alice"
    file.write_text(f"{text}- name: main\n  user: {{token: {BOB}}}\n")
    assert "defines the user 'main' twice" in refused_by_both(file)


def test_a_broken_file_is_named_and_not_quoted(write):
    file = write({"token": ALICE})
    file.with_name("broken").write_text(f"users:\n- user:\n    token: *{ALICE}\n")
    assert "broken is not valid YAML at line 3" in refused_by_both(file, file.with_name("broken"))


IMPERSONATION = {
    "as": "张三",
    "as-uid": "7",
    "as-groups": ["readers", "a, b"],
    "as-user-extra": {"example.com/why 100%": ["audit", "tests"]},
}


def test_it_impersonates_and_has_only_that_users_rights(write):
    file = write({"token": ADMIN, **IMPERSONATION})
    assert agreed(file) == {
        "username": "张三",
        "uid": "7",
        "groups": ["readers", "a, b", "system:authenticated"],
        "extra": IMPERSONATION["as-user-extra"],
    }
    with pytest.raises(ApiError, match='User "张三" cannot list'):
        connect(file).read("/api/v1/nodes")


MISSING_PLUGIN = {"apiVersion": V1, "command": "no-such-plugin", "interactiveMode": "Never"}
NO_AUTHORITY = {"certificate-authority": None}
CAROL_DATA = {"client-certificate-data": encoded(CAROL.pem), "client-key-data": encoded(CAROL.key)}


@pytest.mark.parametrize(
    ("user", "cluster", "name"),
    [
        ({"token": ALICE, "tokenFile": "bob.token"}, {}, "bob"),
        ({"token": ALICE, "tokenFile": "missing"}, {}, "alice"),
        ({"token": ALICE, "exec": MISSING_PLUGIN}, {}, "alice"),
        ({"client-certificate": "carol.crt", "client-key": "carol.key"}, {}, "carol"),
        (CAROL_DATA, {}, "carol"),
        (CAROL_DATA, NO_AUTHORITY | {"insecure-skip-tls-verify": True, "tls-server-name": "other"}, "carol"),
        ({"token": BOB}, NO_AUTHORITY | {"certificate-authority-data": encoded(f"# 中间\n{INTERMEDIATE.pem}")}, "bob"),
        ({"token": BOB}, NO_AUTHORITY | {"certificate-authority-data": encoded(SERVER.pem)}, "bob"),
    ],
)
def test_credentials_and_authorities(write, user, cluster, name):
    assert agreed(write(user, cluster))["username"] == name


@pytest.mark.parametrize(
    ("user", "cluster", "words"),
    [
        ({"token": ADMIN, "as-groups": ["readers"]}, {}, "without `as`"),
        ({"token": ALICE, "as": "admin"}, {}, "cannot impersonate"),
        ({"token": ALICE, "username": "alice"}, {}, "has both a token and a user name"),
        ({"token": f"{ALICE}\n"}, {}, "line break"),
        ({"token": 123}, {}, "Expected `str`, got `int` - at `$.token`"),
        ({"tokenFile": "empty"}, {}, "empty is empty"),
        ({"tokenFile": "missing"}, {}, "missing cannot be read: No such file"),
        ({"client-certificate": "carol.crt"}, {}, "without its key"),
        ({"client-certificate": "carol.crt", "client-key": "server.key"}, {}, "belong together"),
        ({"auth-provider": {"name": "gcp", "config": {"access-token": ALICE}}}, {}, "gke-gcloud-auth-plugin"),
        ({"exec": MISSING_PLUGIN | {"interactiveMode": ""}}, {}, "without interactiveMode"),
        ({"exec": MISSING_PLUGIN | {"interactiveMode": "Always"}}, {}, "needs a terminal"),
        ({"exec": MISSING_PLUGIN | {"apiVersion": f"{V1}alpha1"}}, {}, "$.exec.apiVersion"),
        ({"exec": MISSING_PLUGIN | {"installHint": "Run\nbrew."}}, {}, "where koordui runs. Run brew."),
        ({"token": BOB}, {"insecure-skip-tls-verify": True}, "both a certificate authority and insecure"),
        ({"token": BOB}, {"certificate-authority-data": encoded(ROOT.pem)}, "has both certificate-authority and"),
        ({"token": BOB}, {"certificate-authority": "bob.token"}, "not a certificate in PEM"),
        ({"token": BOB}, {"certificate-authority": "carol.crt"}, "certificate verify failed"),
        ({"token": BOB}, NO_AUTHORITY, "certificate verify failed"),
        ({"token": BOB}, {"tls-server-name": "other"}, "certificate verify failed"),
        ({"token": BOB}, {"proxy-url": "ftp://me:s3cret@127.0.0.1"}, "invalid proxy-url"),
    ],
)
def test_what_kubectl_refuses_is_refused_with_the_reason(write, user, cluster, words):
    assert words in refused_by_both(write(user, cluster))


def test_a_field_that_koordui_does_not_know_is_an_error(write):
    assert "unknown field `as-group`" in failure(write({"token": ADMIN, "as-group": "readers"}))


def test_a_server_with_a_path_prefix(write, plane):
    certificate = plane.folder / "server.crt", plane.folder / "server.key"
    with LoopbackServer(Frontend, certificate, api_server=plane.api_server, prefix="/k8s/c-1", token="") as front:
        assert agreed(write({"token": BOB}, {"server": f"https://127.0.0.1:{front.port}/k8s/c-1/"}))["uid"] == "2"


@pytest.mark.parametrize("as_proxy", [False, True])
def test_a_server_without_a_scheme_is_plain_http_and_gets_no_credential(write, plane, as_proxy):
    with LoopbackServer(Frontend, api_server=plane.api_server, prefix="", token=ADMIN) as front:
        cluster = {"server": f"127.0.0.1:{front.port}", "proxy-url": as_proxy and f"http://127.0.0.1:{front.port}"}
        assert agreed(write({"token": BOB, **IMPERSONATION}, cluster))["groups"][:2] == ["readers", "a, b"]
    assert set(front.seen) == {None}


def test_a_missing_https_is_named(write, plane):
    file = write({"token": BOB}, {"server": f"127.0.0.1:{plane.api_server.port}"})
    assert kubectl(file).returncode
    with pytest.raises(ApiError, match="does not start with https://"):
        connect(file).read("/version")


@pytest.mark.parametrize("source", ["proxy-url", "HTTPS_PROXY"])
@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
def test_a_proxy_with_a_password(write, plane, monkeypatch, scheme, source):
    api = plane.api_server
    certificate = (api.certificate, api.key) if scheme == "https" else None
    authorities = encoded(ROOT.pem + api.certificate.read_text())
    cluster = NO_AUTHORITY | {"server": f"https://{HOST}:{api.port}", "certificate-authority-data": authorities}

    def through(login):
        url = f"{scheme}://{login}@127.0.0.1:{proxy.port}"
        if source == "HTTPS_PROXY":
            monkeypatch.setenv(source, url)
        user = CAROL_DATA if scheme == "https" else {"token": ADMIN, **IMPERSONATION}
        return write(user, cluster | {"tls-server-name": None, "proxy-url": source == "proxy-url" and url})

    with LoopbackServer(SocksProxy if scheme == "socks5" else HttpProxy, certificate, upstream=api.port) as proxy:
        file = through(LOGIN_IN_URL)
        assert agreed(file)["username"] in ("carol", "张三")
        proxy.seen.clear()
        whoami(connect(file))
        assert proxy.seen == [HOST]
        assert f"through the proxy {scheme}://127.0.0.1:{proxy.port}:" in refused_by_both(through("me:s3cret"))


def test_the_environments_proxy_is_not_used_for_loopback(write, plane, monkeypatch):
    with LoopbackServer(HttpProxy, upstream=plane.api_server.port) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://{LOGIN_IN_URL}@127.0.0.1:{proxy.port}")
        assert agreed(write({"token": BOB}))["username"] == "bob"
    assert proxy.seen == []


@pytest.fixture
def plugin(write, tmp_path):
    """A kubeconfig whose exec plug-in notes each run, and then runs `script` or prints what `gives` was told."""
    runs, answer = tmp_path / "runs", tmp_path / "answer"

    def configure(script=f"cat {answer}", cluster=(), **fields):
        file = write({"exec": MISSING_PLUGIN | {"command": "./plugin", **fields}}, cluster)
        file.with_name("plugin").write_text(f'#!/bin/sh\necho "$KUBERNETES_EXEC_INFO" >> {runs}\n{script}\n')
        file.with_name("plugin").chmod(0o700)
        return file

    def gives(seconds=None, **status):
        expiry = seconds and time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + seconds))
        status |= {"expirationTimestamp": expiry}
        answer.write_text(json.dumps({"kind": "ExecCredential", "apiVersion": V1, "status": status}))

    return SimpleNamespace(
        configure=configure, gives=gives, runs=lambda: [json.loads(line) for line in runs.read_text().split()]
    )


@pytest.fixture
def wait(monkeypatch):
    """Lets seconds pass for the credentials, and only then."""
    passed, now = [], time.time()
    clock = SimpleNamespace(time=lambda: now + sum(passed), monotonic=lambda: sum(passed))
    monkeypatch.setattr(credentials, "time", clock)
    return passed.append


@pytest.mark.parametrize("provided", [False, True])
def test_a_plugin_gets_its_arguments_variables_and_cluster(plugin, provided):
    script = """printf '{"kind": "ExecCredential", "apiVersion": "%s", "status": {"token": "%s"}}' "$1" "$TOKEN\""""
    file = plugin.configure(
        script,
        {"extensions": [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "prod"}}]},
        apiVersion=f"{V1}beta1",
        interactiveMode=None,
        args=[f"{V1}beta1"],
        env=[{"name": "TOKEN", "value": BOB}],
        provideClusterInfo=provided,
    )
    assert agreed(file)["username"] == "bob"
    *_, of_kubectl, of_koordui = plugin.runs()
    assert of_koordui == of_kubectl
    assert ("cluster" in of_koordui["spec"]) == provided


def test_a_plugin_runs_once_for_all_threads_and_connections_until_its_token_expires(plugin, wait):
    plugin.gives(token=ALICE, seconds=120)
    file = plugin.configure()
    with ThreadPoolExecutor(8) as pool:
        assert {user["username"] for user in pool.map(whoami, [connect(file) for _ in range(8)])} == {"alice"}
    plugin.gives(token=BOB)
    wait(100)
    connection = connect(file)
    assert (whoami(connection)["username"], len(plugin.runs())) == ("alice", 1)
    wait(100)
    assert (whoami(connection)["username"], len(plugin.runs())) == ("bob", 2)


def test_a_plugin_runs_again_after_a_401_but_not_for_every_one(plugin, wait):
    plugin.gives(token="revoked")
    file = plugin.configure()
    assert all("refused the credential" in failure(file) for _ in range(6))
    assert len(plugin.runs()) == 2
    plugin.gives(token=BOB)
    wait(credentials.FAILURE_SECONDS)
    failure(file)
    assert whoami(connect(file))["username"] == "bob"


def test_a_plugins_certificate_is_used_and_replaced(plugin, wait):
    plugin.gives(clientCertificateData=CAROL.pem, clientKeyData=CAROL.key, seconds=60)
    connection = connect(file := plugin.configure())
    assert agreed(file)["username"] == whoami(connection)["username"] == "carol"
    plugin.gives(clientCertificateData=DAVE.pem, clientKeyData=DAVE.key)
    wait(120)
    assert whoami(connection)["username"] == "dave"


def printing(**credential):
    return f"echo '{json.dumps({'kind': 'ExecCredential', 'apiVersion': V1} | credential)}'"


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (f'echo {BOB}; echo "Session expired: $KEY, token={BOB}" >&2; exit 3', "failed with exit status 3"),
        (f"echo {BOB}", "other than an ExecCredential"),
        (printing(), "neither a token nor"),
        (printing(status={"clientKeyData": BOB}), "only one of"),
        (printing(status={"token": BOB}, apiVersion=f"{V1}beta1"), f"did not answer in {V1}"),
    ],
)
def test_a_failed_plugin_is_named_with_its_hint_and_is_not_run_for_every_request(plugin, wait, caplog, script, words):
    file = plugin.configure(script, installHint="See the wiki.", env=[{"name": "KEY", "value": ALICE}])
    (message,) = {failure(file) for _ in range(3)}
    assert words in message
    assert message.startswith("The kubeconfig's exec plug-in /")
    assert message.endswith("See the wiki.")
    assert len(plugin.runs()) == 1
    assert ("Session expired" in caplog.text) == ("Session expired" in script)
    assert "s3cret" not in caplog.text
    assert kubectl(file).returncode


def test_a_plugin_that_hangs_is_ended_with_its_children(plugin, monkeypatch, tmp_path):
    monkeypatch.setattr(exec_plugin, "TIMEOUT_SECONDS", 1)
    assert "did not finish within 1 s" in failure(plugin.configure(f"sleep 60 & echo $! > {tmp_path}/child; wait"))
    child = int((tmp_path / "child").read_text())
    eventually(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE)


def test_a_token_file_is_read_again(write, wait):
    file = write({"tokenFile": "bob.token"})
    connection = connect(file)
    assert whoami(connection)["username"] == "bob"
    file.with_name("bob.token").write_text(ALICE)
    wait(credentials.FILE_SECONDS)
    assert whoami(connection)["username"] == "alice"


def test_a_pod_uses_its_service_account(write, plane, monkeypatch):
    from kubernetes.config import incluster_config

    file = write({})
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(plane.api_server.port))
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(file.with_name("bob.token")))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(plane.api_server.certificate))
    assert {whoami(connect(file.with_name(name)))["username"] for name in ("none", "empty")} == {"bob"}


def id_token(seconds):
    claims = encoded(json.dumps({"exp": int(time.time() + seconds)})).rstrip("=")
    return f"e30.{claims}.s3cret"


class Issuer(QuietHandler):
    def do_GET(self):
        self.server.seen.append("discovery")
        self.answer(200, json.dumps({"token_endpoint": f"https://127.0.0.1:{self.server.port}/token"}).encode())

    def do_POST(self):
        self.server.seen.append(self.read_body().decode())
        tokens = {"access_token": "-", "token_type": "Bearer", "id_token": self.server.token, "refresh_token": "next"}
        self.answer(200, json.dumps(tokens).encode())


def test_an_oidc_token_is_renewed_when_it_has_expired_and_only_by_a_trusted_issuer(write, plane):
    api, valid = plane.api_server, id_token(3600)

    def sent(**config):
        usual = {"idp-issuer-url": f"https://127.0.0.1:{issuer.port}", "client-id": "cli", "refresh-token": "first"}
        with connect(write({"auth-provider": {"name": "oidc", "config": usual | config}})).authenticated() as request:
            return request[1]["Authorization"]

    with LoopbackServer(Issuer, (api.certificate, api.key), token=id_token(7200)) as issuer:
        assert sent(**{"id-token": valid}) == f"Bearer {valid}"
        with pytest.raises(ApiError, match="no valid OIDC id-token"):
            sent(**{"id-token": id_token(-10)})
        assert issuer.seen == []
        trusting = {"id-token": id_token(-10), "idp-certificate-authority": str(api.certificate)}
        assert sent(**trusting) == sent(**trusting) == f"Bearer {issuer.token}"
        assert ["refresh_token=first" in request for request in issuer.seen] == [False, True]
