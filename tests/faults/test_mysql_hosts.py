"""MySQL as hosts set it up: with TLS, with URLs in their own words, and with a binary log."""

import pytest
from sqlalchemy import create_engine, text

from deadpool import Deadpool
from tests.faults import servers
from tests.support.databases import fresh_database
from tests.support.needs import need
from tests.support.scripted import Scripted, run_once

pytestmark = pytest.mark.parametrize("kind", ["mysql"], indirect=True)


@pytest.fixture(scope="module")
def secure():
    """A server with a certificate for localhost, and a binary log."""
    need(servers.program("openssl") and servers.program(servers.PROGRAMS["mysql"]), "openssl or MariaDB is missing")
    with servers.running("mysql") as server:
        key, server.certificate = server.folder / "key.pem", server.folder / "certificate.pem"
        subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
        request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]
        servers.set_up(*request, "-keyout", key, "-out", server.certificate, folder=server.folder)
        server.stop()
        server.command += [f"--ssl-key={key}", f"--ssl-cert={server.certificate}", "--log-bin"]
        server.start()
        yield server


@pytest.fixture
def secure_url(secure, tmp_path):
    with fresh_database("mysql", tmp_path, secure.url) as url:
        yield url


def cipher_of_a_job(make_pool, url):
    seen = []
    job = Scripted(lambda run: seen.extend(run.session.execute(text("SHOW STATUS LIKE 'Ssl_cipher'")).one()))
    run_once(make_pool, job, database=url)
    return seen[1]


@pytest.mark.parametrize("driver", ["pymysql", "mysqldb"])
@pytest.mark.parametrize("query", ["ssl-mode=REQUIRED", "sslMode=required", "sslmode=require"])
def test_a_hosts_url_gets_tls(make_pool, secure_url, driver, query):
    assert cipher_of_a_job(make_pool, f"{secure_url.replace('pymysql', driver)}?{query}")


def test_a_mode_that_verifies_does_verify(make_pool, secure, secure_url):
    with_ca, by_name = f"&ssl-ca={secure.certificate}", secure_url.replace("127.0.0.1", "localhost")
    assert cipher_of_a_job(make_pool, f"{secure_url}?ssl-mode=VERIFY_CA{with_ca}")
    assert cipher_of_a_job(make_pool, f"{by_name}?ssl-mode=VERIFY_IDENTITY{with_ca}")
    for refused in (f"{secure_url}?ssl-mode=VERIFY_IDENTITY{with_ca}", f"{by_name}?ssl-mode=VERIFY_CA"):
        with pytest.raises(RuntimeError, match="certificate verify failed"):
            Deadpool(refused, []).migrate()


@pytest.mark.parametrize("driver", ["pymysql", "mysqldb"])
def test_tls_is_not_dropped_for_a_server_that_has_none(url, driver):
    with pytest.raises(RuntimeError, match=r"TLS|SSL"):
        Deadpool(f"{url.replace('pymysql', driver)}?ssl-mode=REQUIRED", []).migrate()


@pytest.mark.parametrize(
    ("as_given", "query", "message"),
    [
        (str, "ssl-mode=ALWAYS", "use one of DISABLED"),
        (str, "sslaccept=strict", "'sslaccept'.*for TLS, write"),
        (str, "reconnect=true", "'reconnect'.*remove it"),
        (create_engine, "ssl-mode=REQUIRED", "'ssl-mode'.*for TLS, write"),
    ],
)
def test_an_option_that_the_driver_does_not_take_is_named_with_the_fix(url, as_given, query, message):
    with pytest.raises(RuntimeError, match=message):
        Deadpool(as_given(f"{url}?{query}"), []).migrate()


@pytest.mark.parametrize("migrated", [False, True])
def test_statement_logging_is_refused_at_the_start(make_pool, secure, secure_url, migrated):
    if migrated:
        make_pool(database=secure_url).migrate()
    servers.execute(secure.url, "SET GLOBAL binlog_format = STATEMENT")
    try:
        with pytest.raises(RuntimeError, match="set binlog_format to ROW or MIXED"):
            make_pool(Scripted(), database=secure_url).start()
    finally:
        servers.execute(secure.url, "SET GLOBAL binlog_format = MIXED")
