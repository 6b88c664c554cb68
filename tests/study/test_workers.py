import getpass
import glob
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from deburr import InputError
from deburr.results import Result
from studies import run_study, start, wait_for

PASSWORD = "s3cret-w0rd"


class Server:
    """A real PostgreSQL on loopback. It refuses to run as root, so root runs it as `postgres`."""

    def __init__(self, programs, folder):
        self.programs, self.folder = programs, folder
        self.user = "postgres" if os.geteuid() == 0 else getpass.getuser()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"postgresql+psycopg://deburr:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        (folder / "password").write_text(PASSWORD)
        shutil.chown(folder, self.user)
        self.call("initdb", "-U", "deburr", "-A", "scram-sha-256", "--no-sync", f"--pwfile={folder}/password")

    def call(self, program, *arguments):
        command = [self.programs / program, "-D", self.folder / "data", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=self.folder, user=self.user)

    def start(self):
        self.call(
            "pg_ctl", "start", "-l", self.folder / "log", "-o", f"-p {self.port} -h 127.0.0.1 -k {self.folder} -F"
        )

    def crash(self):
        self.call("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture
def server():
    initdb = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if initdb is None:
        assert not os.environ.get("CI"), "PostgreSQL is not installed"
        pytest.skip("PostgreSQL is not installed")
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(initdb).parent, Path(folder))
        server.start()
        yield server
        server.crash()


def assert_budget_kept(output, budget):
    result = Result.read(output)
    assert [trial.number for trial in result.trials] == list(range(budget))
    assert len({tuple(trial.params.values()) for trial in result.trials}) == budget


def test_two_workers_on_one_output(config_file, tmp_path):
    logs = [tmp_path / f"log{number}" for number in range(2)]
    workers = [start(config_file, "--study.trials", 160, log=log) for log in logs]
    assert [worker.wait(280) for worker in workers] == [0, 0], [log.read_text() for log in logs]
    assert_budget_kept(tmp_path / "out", 160)
    counts = [log.read_text().count(" Trial ") for log in logs]
    assert sum(counts) == 160 and min(counts) > 0
    assert sum(log.read_text().count("Exporting") for log in logs) == 1


def test_three_workers_on_postgresql_with_a_kill_and_a_restart(server, config_file, tmp_path):
    logs, outputs = ([tmp_path / f"{name}{number}" for number in range(3)] for name in ("log", "machine"))
    flags = "--study.trials", 160, "--study.storage", server.url
    workers = [start(config_file, *flags, "--output", output, log=log) for log, output in zip(logs, outputs)]
    try:
        assert wait_for(logs[0], " Trial ", workers[0], count=2), logs[0].read_text()
        workers[0].kill()
        assert wait_for(logs[1], " Trial ", workers[1], count=4), logs[1].read_text()
        server.crash()
        assert wait_for(logs[1], "database is unavailable", workers[1]), logs[1].read_text()
        server.start()
        assert [worker.wait(280) for worker in workers[1:]] == [0, 0], [log.read_text() for log in logs]
    finally:
        for worker in workers:
            worker.kill()
    for output in outputs[1:]:
        assert_budget_kept(output, 160)
    assert sum((output / "model").exists() for output in outputs) == 1
    assert sum(log.read_text().count("Finding directions") for log in logs) == 1
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and PASSWORD.encode() in file.read_bytes()]
    with pytest.raises(InputError, match="seed.*--study.name"):
        run_study(config_file, study__storage=server.url, seed=9)
    with pytest.raises(InputError, match="authentication failed") as caught:
        run_study(config_file, study__storage=server.url.replace(PASSWORD, "wr0ng-w0rd"))
    assert "w0rd" not in str(caught.value)
