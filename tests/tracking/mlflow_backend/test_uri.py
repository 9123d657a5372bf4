import re
import shutil
import subprocess
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import slimsweep
from slimcore.errors import SlimError
from sweeps.config.schema import read_settings
from tracking.mlflow_backend.uri import (
    check_server,
    check_tracking,
    get_sqlite_path,
    get_stored_uri,
    redact_uri,
    resolve_uri,
    to_sqlite_uri,
)

PASSWORD = "s3cret"


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("http://ann:pw@host:5000/mlflow", "http://host:5000/mlflow"),
        ("https://ann@corp.example:p@s/s#:w@host", "https://***"),
        ("https://ann@corp.example:p@ss:w@host", "https://host"),
        ("postgresql://host/db?password=p@ss", "postgresql://***"),
        ("https://hub.example\\@corp.example", "https://***"),
        ("ann:pw@host:5000", "host:5000"),
        ("postgresql+psycopg://host/db?password=pw", "postgresql+psycopg://host/db"),
        ("https://host?token=pw", "https://host"),
        ("http://token@host:5000", "http://host:5000"),
        ("sqlite:////runs/a:b@c/mlflow.db", "sqlite:////runs/a:b@c/mlflow.db"),
    ],
)
def test_redact_uri_removes_possible_credentials(uri, expected):
    assert redact_uri(uri) == expected


@pytest.mark.parametrize("userinfo", ["", f"ann:{PASSWORD}@", f"ann@corp.example:p@{PASSWORD}@"])
@pytest.mark.parametrize(
    "address",
    ["hub.example/user/a@corp.example/proxy", "hub.example:8443/a@corp.example", "[::1]:5000/@a/b@c"],
)
def test_stored_uri_keeps_host_and_path(userinfo, address):
    overrides = {"model": "best.pt", "data": "data.yaml", "tracking.uri": f"https://{userinfo}{address}"}
    assert read_settings(None, overrides).to_config_dict()["tracking"]["uri"] == f"https://{address}"


def test_login_is_sent_to_possibly_truncated_uri_only_after_confirmation(record_factory, monkeypatch):
    uri = "https://corp.example/proxy"
    legacy_sweep = record_factory.create_sweep(tracking_uri=uri)
    assert get_stored_uri(legacy_sweep) == uri
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", PASSWORD)
    assert get_stored_uri(record_factory.create_sweep(tracking_uri=uri, is_tracking_uri_exact=True)) == uri
    assert (
        get_stored_uri(record_factory.create_sweep(tracking_uri="https://corp.example"))
        == "https://corp.example"
    )
    with pytest.raises(SlimError, match=f"export MLFLOW_TRACKING_URI={uri}"):
        get_stored_uri(legacy_sweep)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert get_stored_uri(legacy_sweep) == uri


def test_resuming_from_recorded_sweep_file_needs_confirmation_too(
    sweep_directory, record_factory, free_port, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", PASSWORD)
    uri = f"http://127.0.0.1:{free_port}/proxy"
    settings = {"model": "best.pt", "data": "data.yaml", "tracking": {"uri": uri}}
    sweep_directory.write_sweep(record_factory.create_sweep(tracking_uri=uri, settings=settings))
    with pytest.raises(SlimError, match="login was not sent"):
        slimsweep.run(sweep_directory.settings.path, out=sweep_directory.root.path)


def test_damaged_default_database_does_not_block_run(sweep_directory, tmp_path):
    (sweep_directory.root / "mlflow.db").write(b"not a database" * 100)
    with pytest.raises(SlimError, match=r"absent\.pt"):
        slimsweep.run(
            model=tmp_path / "absent.pt", data=tmp_path / "data.yaml", out=sweep_directory.root.path
        )


def test_password_that_parses_as_port_and_path_is_not_shown(free_port):
    assert "%2F" in get_error_message(f"http://127.0.0.1:{free_port}/{PASSWORD}@127.0.0.1")


def test_deleted_experiment_is_reported_first_with_restore_command(empty_database, tmp_path):
    from mlflow import MlflowClient

    (tmp_path / "team's runs").mkdir()
    uri = to_sqlite_uri(shutil.copy(empty_database, tmp_path / "team's runs/mlflow.db"))
    client = MlflowClient(uri)
    client.delete_experiment(client.create_experiment("boats"))
    # The model does not exist, so each call fails before it reads any input.
    inputs = {"model": tmp_path / "boats.pt", "data": tmp_path / "data.yaml"}
    with pytest.raises(SlimError, match="'boats' was deleted"):
        slimsweep.run(**inputs, out=tmp_path / "team's runs", settings={"tracking.experiment": "boats"})
    with pytest.raises(SlimError, match="'boats' was deleted") as raised:
        slimsweep.check(**inputs, settings={"tracking.uri": uri})
    subprocess.run(re.search("`(.*)`", str(raised.value))[1], shell=True, check=True, cwd=tmp_path)
    assert client.get_experiment_by_name("boats").lifecycle_stage == "active"
    assert [path.name for path in tmp_path.iterdir()] == ["team's runs"]


def test_experiment_deleted_on_server_is_reported_without_password(mlflow_server_uri, tmp_path):
    from mlflow import MlflowClient

    client, uri = MlflowClient(mlflow_server_uri), mlflow_server_uri.replace("//", f"//ann:{PASSWORD}@")
    check_tracking(uri, "deleted", tmp_path)
    client.delete_experiment(client.create_experiment("deleted"))
    with pytest.raises(SlimError, match=f"`MLFLOW_TRACKING_URI={mlflow_server_uri} .* experiments restore"):
        check_tracking(uri, "deleted", tmp_path)


def test_check_tracking_rejects_unusable_database_and_writes_nothing(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database" * 100)
    with pytest.raises(SlimError, match="file is not a database"):
        check_tracking(to_sqlite_uri(tmp_path / "notes.txt"), "ships", tmp_path)
    with pytest.raises(SlimError, match=r"notes\.txt is not a directory"):
        check_tracking(to_sqlite_uri(tmp_path / "notes.txt/mlflow.db"), "ships", tmp_path)
    check_tracking(to_sqlite_uri(tmp_path / "new/mlflow.db"), "ships", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_resolve_uri_makes_sqlite_path_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uri = resolve_uri("sqlite:///runs/100%25.db")
    assert get_sqlite_path(uri) == tmp_path / "runs/100%.db"
    assert resolve_uri(uri) == uri
    check_server(uri)


def get_error_message(uri):
    with pytest.raises(SlimError) as raised:
        check_server(uri)
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("./mlruns", "file store"),
        ("file:///mlruns", "file store"),
        ("databricks", "Databricks workspace"),
        ("databricks://profile", "Databricks workspace"),
        ("mlflow.example", "is not http://HOST:PORT"),
        ("sqlite:///mlflow.db", "depends on the working directory"),
        ("sqlite:////", "is a directory"),
        ("127.0.0.1:5000", "is not http://HOST:PORT"),
        (f"postgresql://ann:{PASSWORD}@127.0.0.1/db", "through `mlflow server`"),
        (f"http://ann:{PASSWORD}/x@127.0.0.1", "percent-encoded"),
        ("http://", "not a server's address"),
    ],
)
def test_check_server_rejects_invalid_uri_with_remedy(uri, message):
    assert message in get_error_message(uri)


def test_check_server_rejects_unreachable_server(free_port):
    assert "does not answer" in get_error_message(f"http://ann:{PASSWORD}@127.0.0.1:{free_port}")


def test_check_server_requires_allowed_host_and_root_path(mlflow_server_uri):
    check_server(mlflow_server_uri)
    assert "--allowed-hosts localhost:" in get_error_message(
        mlflow_server_uri.replace("127.0.0.1", "localhost")
    )
    assert "the server's root" in get_error_message(
        f"{mlflow_server_uri}/wrong".replace("//", f"//ann:{PASSWORD}@")
    )


def test_check_server_sends_password_and_explains_401():
    authorization_headers = []

    class UnauthorizedHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            authorization_headers.append(self.headers["Authorization"])
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(401)

    with HTTPServer(("127.0.0.1", 0), UnauthorizedHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert "MLFLOW_TRACKING_PASSWORD" in get_error_message(
            f"http://ann:{PASSWORD}@127.0.0.1:{server.server_port}"
        )
    assert authorization_headers == ["Basic YW5uOnMzY3JldA=="]
