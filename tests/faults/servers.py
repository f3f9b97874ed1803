"""Database servers of the tests' own, on loopback, which they may stop and restart."""

import argparse
import glob
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sqlalchemy import create_engine, make_url
from sqlalchemy.exc import DBAPIError
from sqlalchemy.pool import NullPool

from tests.support.databases import SERVERS
from tests.support.waiting import until

PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)])
PROGRAMS = {"postgres": "initdb", "mysql": "mariadb-install-db", "pgbouncer": "pgbouncer"}
USER = "nobody" if os.geteuid() == 0 else None  # None of these servers runs as root.


def program(name):
    return shutil.which(name, path=PATH)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self, command, url, folder, ending):
        self.command, self.url, self.folder, self.ending = command, url, folder, ending

    def start(self):
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, user=USER, cwd=self.folder)
        until(self.answers, pause=0.1)

    def stop(self):
        """Without warning: what was not committed is lost."""
        self.process.send_signal(self.ending)
        self.process.wait()

    def answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        return answers(self.url)


def execute(url, statement):
    with create_engine(url, isolation_level="AUTOCOMMIT", poolclass=NullPool).connect() as connection:
        connection.exec_driver_sql(statement)


def answers(url):
    try:
        execute(url, "SELECT 1")
    except DBAPIError:
        return False
    return True


def set_up(*command, folder):
    subprocess.run(command, check=True, capture_output=True, user=USER, cwd=folder)


def postgres(folder, port, programs=None):
    initdb = Path(programs, "initdb") if programs else Path(program("initdb")).resolve()
    set_up(initdb, "-D", folder / "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "-N", folder=folder)
    # Only processes are killed here, never the machine, so nothing depends on fsync.
    options = ["-D", folder / "data", "-p", str(port), "-h", "127.0.0.1", "-k", folder, "-c", "fsync=off"]
    url = f"postgresql+psycopg://postgres@127.0.0.1:{port}/postgres"
    return Server([initdb.with_name("postgres"), *options], url, folder, signal.SIGQUIT)


def mysql(folder, port, programs=None):
    """MariaDB, or MySQL itself from this folder of programs."""
    # A server that starts deletes the temporary tables that it finds, also those of another.
    common = ["--no-defaults", f"--datadir={folder}/data", f"--tmpdir={folder}"]
    if programs:
        # With no TLS, so that a Proxy can read the statements.
        command = [Path(programs, "mysqld"), *common, "--tls-version=", "--mysqlx=OFF", "--skip-log-bin"]
        # Or making each test's tables takes seconds.
        command += ["--innodb-flush-method=nosync", "--innodb-doublewrite=OFF", "--innodb-file-per-table=OFF"]
        command += ["--performance-schema=OFF", "--innodb-log-writer-threads=OFF"]
        set_up(*command, "--initialize-insecure", folder=folder)
    else:
        common.append("--innodb-log-file-size=16M")
        command = [program("mariadbd"), *common, "--debug-no-sync"]
        set_up(program("mariadb-install-db"), *common, "--auth-root-authentication-method=normal", folder=folder)
    options = [
        f"--port={port}",
        "--bind-address=127.0.0.1",
        f"--socket={folder}/socket",
        "--innodb-flush-log-at-trx-commit=2",
    ]
    url = f"mysql+pymysql://root@127.0.0.1:{port}/mysql"
    return Server([*command, *options], url, folder, signal.SIGKILL)


def galera(folder, port, group_port, joins=None):
    """A node that founds a cluster, or joins the one whose member has that group port."""
    server = mysql(folder, port)
    listeners = f"gmcast.listen_addr=tcp://127.0.0.1:{group_port};ist.recv_addr=127.0.0.1:{free_port()}"
    server.command += [
        "--binlog-format=ROW",
        "--innodb-autoinc-lock-mode=2",
        "--wsrep-on=ON",
        "--wsrep-provider=/usr/lib/galera/libgalera_smm.so",
        f"--wsrep-provider-options={listeners};ist.recv_bind=127.0.0.1;gcache.size=16M",
        f"--wsrep-node-address=127.0.0.1:{group_port}",
        f"--wsrep-sst-receive-address=127.0.0.1:{free_port()}",
        "--wsrep-cluster-address=gcomm://" + (f"127.0.0.1:{joins}" if joins else ""),
    ]
    return server


def pgbouncer(folder, port, behind):
    behind = make_url(behind)
    (folder / "pgbouncer.ini").write_text(
        f"[databases]\n{behind.database} = host=127.0.0.1 port={behind.port} user={behind.username}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 5\n"
    )
    url = behind.set(port=port).render_as_string()
    return Server([program("pgbouncer"), folder / "pgbouncer.ini"], url, folder, signal.SIGKILL)


@contextmanager
def running(kind, **options):
    with tempfile.TemporaryDirectory(prefix="deadpool-") as folder:
        if USER:
            shutil.chown(folder, USER)
        server = globals()[kind](Path(folder), free_port(), **options)
        server.start()
        try:
            yield server
        finally:
            server.stop()


def main():
    """Run a command with both test variables set. One that is not set yet gets a new server, which syncs nothing."""
    parser = argparse.ArgumentParser(description=main.__doc__)
    for kind in SERVERS:
        parser.add_argument(f"--{kind}", metavar="BIN", help="start this server from this folder of programs")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    given = vars(parser.parse_args())
    with ExitStack() as stack:
        for kind, variable in SERVERS.items():
            if given[kind] or not os.environ.get(variable):
                os.environ[variable] = stack.enter_context(running(kind, programs=given[kind])).url
        return subprocess.run(given["command"]).returncode


if __name__ == "__main__":
    sys.exit(main())
