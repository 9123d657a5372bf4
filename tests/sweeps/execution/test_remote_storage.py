"""The S3 lease, S3 errors and the transfer of images to a node. No test here starts Ray."""

import contextlib
import functools
import os
import pickle
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import slimsweep
from slimcore.errors import SlimError
from sweeps.execution.data_transfer import fetch_dataset_from_driver
from tracking.records import TrialRecord
from tracking.storage import lease
from tracking.storage.conditional_object import ConditionalObject
from tracking.storage.path import StorageError, StoragePath
from tracking.storage.sweep_directory import SweepDirectory, SweepLockedError
from tracking.storage.trial_repository import TrialRepository


def test_node_fetches_each_image_once(trained_model_and_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    requested_paths = []

    def read_files(paths):
        requested_paths.extend(paths)
        return [path.read_bytes() for path in paths]

    with ThreadPoolExecutor(3) as workers:
        list(
            workers.map(
                lambda _: fetch_dataset_from_driver(trained_model_and_dataset[1], read_files), range(3)
            )
        )
    assert len(requested_paths) == len(set(requested_paths)) == 96 + 32 + 16


def test_unreachable_storage_times_out_with_the_cause(s3_uri, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(StorageError, match=r"NETWORK_CONNECTION.*AWS_ENDPOINT_URL"):
            SweepDirectory(s3_uri, 1).has_sweep()


SUSPENDED_DRIVER_SCRIPT = """
import sys
from tracking.storage import sweep_directory, lease
lease.HEARTBEAT_INTERVAL_S = 0.3
try:
    with sweep_directory.SweepDirectory(sys.argv[1]).lock():
        print("locked", flush=True)
        input()
        sweep_directory.SweepDirectory(sys.argv[1]).csv.write(b"outdated")
except lease.LeaseLostError as error:
    print("Caught:", error)
"""


@pytest.mark.parametrize("is_successor_running", [True, False])
def test_driver_suspended_during_takeover_raises_and_writes_nothing(
    s3_uri, start_process, monkeypatch, is_successor_running
):
    monkeypatch.setattr(lease, "HEARTBEAT_INTERVAL_S", 0.3)
    driver = start_process(s3_uri, program=("-c", SUSPENDED_DRIVER_SCRIPT), stdin=subprocess.PIPE)
    assert driver.stdout.readline() == "locked\n"
    driver.suspend()
    # The write is then due as soon as the process resumes, with or without a heartbeat before it.
    print(file=driver.stdin, flush=True)
    with contextlib.ExitStack() as successor:
        successor.enter_context(SweepDirectory(s3_uri).lock())
        if not is_successor_running:
            successor.close()
        driver.resume()
        assert driver.communicate(timeout=60)[0].startswith("Caught: Another driver has taken over")
    assert (driver.returncode, StoragePath.from_uri(s3_uri).list_children()) == (0, [])


def test_workers_cannot_write_after_takeover(s3_uri, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_INTERVAL_S", 0.3)
    root = StoragePath.from_uri(s3_uri)
    with contextlib.ExitStack() as driver:
        driver.enter_context(SweepDirectory(s3_uri).lock())
        worker_file = pickle.loads(pickle.dumps(lease.bind_to_lease(root))) / "stages/model.pt"
        worker_file.write(b"before")
        (root / ".lock").write(b"another driver")
        with pytest.raises(lease.LeaseLostError):
            driver.close()
    for change in (functools.partial(worker_file.write, b"after"), worker_file.delete):
        with pytest.raises(lease.LeaseLostError):
            change()
    assert (worker_file.read(), (root / ".lock").read()) == (b"before", b"another driver")


def test_repair_records_undoes_a_late_upload(s3_uri):
    repository, running = (
        TrialRepository(SweepDirectory(s3_uri)),
        TrialRecord(id="t001", status="running", started=0),
    )
    repository.save_trial(running.model_copy(update={"status": "complete"}))
    SweepDirectory(s3_uri).write_trial(running)
    repository.repair_records()
    assert [trial.status for trial in SweepDirectory(s3_uri).read_trials()] == ["complete"]


def test_lease_expires_only_if_its_driver_is_dead(s3_uri, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_INTERVAL_S", 0.3)
    (StoragePath.from_uri(s3_uri) / ".lock").write(b"a killed driver")
    assert not SweepDirectory(s3_uri).is_locked()
    with SweepDirectory(s3_uri).lock():
        assert SweepDirectory(s3_uri).is_locked()
        with pytest.raises(SweepLockedError), SweepDirectory(s3_uri).lock():
            pass
    assert not (StoragePath.from_uri(s3_uri) / ".lock").exists()


@pytest.mark.parametrize("initial_content", [None, b"a killed driver"])
def test_one_of_several_concurrent_drivers_acquires_the_lease(s3_uri, monkeypatch, initial_content):
    """Every driver has found the lease free before any of them writes."""
    file, barrier = StoragePath.from_uri(s3_uri) / ".lock", threading.Barrier(4, timeout=60)
    if initial_content:
        file.write(initial_content)

    def read_version_concurrently(lock_object):
        version = lock_object.read()
        barrier.wait()
        return version

    def try_to_acquire(_):
        with contextlib.suppress(lease.LeaseHeldError):
            return lease._create_lease(file).owner.token

    monkeypatch.setattr(lease, "_wait_for_expiry", read_version_concurrently)
    with ThreadPoolExecutor(barrier.parties) as drivers:
        tokens = list(filter(None, drivers.map(try_to_acquire, range(barrier.parties))))
    assert tokens == [file.read()]


@pytest.mark.parametrize("is_successor_running", [True, False])
def test_renewal_does_not_overwrite_a_takeover_after_its_read(s3_uri, monkeypatch, is_successor_running):
    file = StoragePath.from_uri(s3_uri) / ".lock"
    held_lease, write_if_unchanged = lease._create_lease(file), ConditionalObject.write_if_unchanged

    def write_after_takeover(*arguments):
        file.write(b"another driver")
        if not is_successor_running:
            file.delete()
        return write_if_unchanged(*arguments)

    monkeypatch.setattr(ConditionalObject, "write_if_unchanged", write_after_takeover)
    with pytest.raises(lease.LeaseLostError):
        held_lease.renew()
    assert ConditionalObject(file).read().content == (b"another driver" if is_successor_running else b"")


def test_repeated_conditional_write_is_not_a_conflict(s3_uri):
    lock_object = ConditionalObject(StoragePath.from_uri(s3_uri) / ".lock")
    version = lock_object.read()
    results = [lock_object.write_if_unchanged(version, content) for content in (b"first", b"first", b"other")]
    assert results == [True, True, False]


def test_lease_reports_wrong_credentials(s3_uri, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StorageError, match="and the credentials"), SweepDirectory(s3_uri).lock():
        pass


def test_wrong_key_and_key_in_the_uri_are_refused_immediately(s3_uri, run_cli, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "ACCESS_DENIED" in run_cli("pick", s3_uri, status=1).stderr
    with pytest.raises(SlimError, match=r"^Give a path(?!.*s3cret)"):
        slimsweep.run(model="s3://me:s3cret@bucket/best.pt", data="data.yaml")


def test_lease_sends_unsigned_requests_without_credentials(s3_uri, monkeypatch):
    """The server then decides, as it does for pyarrow. This one denies anonymous access."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    with pytest.raises(StorageError, match=r"AccessDenied.*and the credentials"):
        ConditionalObject(StoragePath.from_uri(s3_uri) / ".lock").read()
