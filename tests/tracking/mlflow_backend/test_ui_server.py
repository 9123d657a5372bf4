import signal
import socket
import subprocess
import sys

import psutil
import pytest

from slimcore.errors import SlimError
from tracking.mlflow_backend.sync import MlflowSynchronizer
from tracking.mlflow_backend.ui_server import serve_ui
from tracking.reports.html_report import write_report

SERVE_SCRIPT = """
import sys
from tracking.storage.sweep_directory import SweepDirectory
from tracking.mlflow_backend.ui_server import serve_ui
serve_ui(SweepDirectory(sys.argv[1]), int(sys.argv[2]), lambda url: print(url, flush=True))
"""


@pytest.fixture
def completed_sweep(mlflow_directory, record_factory):
    sweep = record_factory.create_sweep()
    mlflow_directory.write_sweep(sweep)
    for trial in record_factory.create_trials():
        mlflow_directory.write_trial(trial)
    write_report(mlflow_directory, sweep, record_factory.create_trials())
    return mlflow_directory


@pytest.fixture
def start_ui(completed_sweep, free_port):
    """A function that starts the UI in a subprocess, and returns the process and its printed URL."""
    processes = []

    def start_process():
        command = [sys.executable, "-c", SERVE_SCRIPT, completed_sweep.root.path, str(free_port)]
        processes.append(psutil.Popen(command, stdout=subprocess.PIPE, text=True))
        return processes[0], processes[0].stdout.readline().strip()

    yield start_process
    for process in processes:
        if process.poll() is None:
            process.terminate()
        process.communicate()


def test_ui_keeps_run_list_after_reload_and_back_and_displays_report(start_ui, browser):
    _, url = start_ui()
    page = browser.new_page(viewport={"width": 1500, "height": 900})
    page.set_default_timeout(180_000)
    page.goto(url)
    run_links = page.locator(".ag-pinned-left-cols-container a")

    def assert_sweep_view():
        run_links.first.wait_for()
        page.locator(".ag-header-cell", has_text="latency_ms").wait_for()
        assert run_links.all_inner_texts()[:4] == ["t002", "t001", "t003", "base"]

    assert_sweep_view()
    page.reload()
    assert_sweep_view()
    run_links.get_by_text("t001").click()
    page.get_by_role("tab", name="Artifacts").wait_for()
    page.go_back()
    assert_sweep_view()
    run_links.get_by_text("ships").click()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("report.html").click()
    report = page.frame_locator("iframe#html")
    report.locator("#pareto-chart .point").first.wait_for()
    assert report.locator("#pick-summary").inner_text() == "t001, 2.0× as fast"


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_ui_preserves_running_sweep_and_leaves_no_processes(
    start_ui, completed_sweep, record_factory, free_port, signal_number
):
    synchronizer = MlflowSynchronizer(completed_sweep, completed_sweep.read_sweep(), None)
    with completed_sweep.lock():
        synchronizer.sync([record_factory.create_unfinished_trial("t005", "running")])
        process, _ = start_ui()
    assert [run.info.status for run in synchronizer.store.search_runs()] == ["RUNNING"] * 2
    descendants = process.children(recursive=True)
    listening_addresses = {
        connection.laddr
        for child in descendants
        for connection in child.net_connections()
        if connection.status == "LISTEN"
    }
    assert listening_addresses == {("127.0.0.1", free_port)}
    assert len(descendants) == 2  # `mlflow server` and its one worker

    process.send_signal(signal_number)
    assert process.wait(10) == 0
    assert [
        child for child in descendants if child.is_running() and child.status() != psutil.STATUS_ZOMBIE
    ] == []


def test_serve_ui_rejects_port_in_use(completed_sweep, free_port):
    with (
        socket.create_server(("127.0.0.1", free_port)),
        pytest.raises(SlimError, match=f"Port {free_port} is in use"),
    ):
        serve_ui(completed_sweep, free_port)


def test_serve_ui_only_reports_url_for_tracking_server(sweep_directory, record_factory, mlflow_server_uri):
    sweep_directory.write_sweep(
        record_factory.create_sweep(tracking_uri=mlflow_server_uri.replace("//", "//ann@"))
    )
    reported_urls = []
    serve_ui(sweep_directory, report_url=reported_urls.append)
    assert reported_urls[0].startswith(f"{mlflow_server_uri}/#/experiments/")
    assert not (sweep_directory.root / "mlflow.db").exists()
