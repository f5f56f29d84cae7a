"""A bucket's lock, on a real S3 server that has been given the quirks of others."""

import os
import subprocess

import pytest
from s3_proxy import Proxy, through

PURGE = ["purge", "--since=2026-03-10", "--until=2026-03-11"]


class RefusesQuotes(Proxy):
    """Ceph and DigitalOcean Spaces take only a bare ETag."""

    def refusal(self):
        return 412 if '"' in self.headers.get("If-Match", "") else None


class RefusesIfMatch(Proxy):
    def refusal(self):
        return 412 if "If-Match" in self.headers else None


class IgnoresConditions(Proxy):
    """Google's S3 API answers every PUT with success."""

    def status(self, status):
        return 200 if status == 412 else status


@pytest.fixture
def locked(bucket):
    """A store with a lock whose holder has died."""
    bucket.run("simulate", "--verifications=20", "--duration=2m", "--start=2026-03-10")
    env = os.environ
    url = f"{env['AWS_ENDPOINT_URL']}/{bucket.env['GPUBLAME_STORE'].removeprefix('s3://')}/LOCK"
    signed = ["--aws-sigv4", f"aws:amz:{env['AWS_REGION']}:s3", "--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
    user = f"{env['AWS_ACCESS_KEY_ID']}:{env['AWS_SECRET_ACCESS_KEY']}"
    subprocess.run(["curl", "--silent", "--fail", *signed, "--user", user, "-XPUT", "-ddead", url], check=True)
    return bucket


def test_an_abandoned_lock_is_announced_and_taken_over_with_a_bare_etag(locked):
    with through(RefusesQuotes, locked):
        done = locked.attempt(*PURGE)
        assert done.returncode == 0 and "Waiting for s3://" in done.stderr, done.stderr
        assert locked.count("spans") == 0


@pytest.mark.parametrize("quirk", [IgnoresConditions, RefusesIfMatch])
def test_a_server_that_cannot_be_locked_is_named_as_such_and_nothing_is_removed(locked, quirk):
    spans = locked.count("spans")
    with through(quirk, locked):
        for command in (PURGE, ["compact", "--retention=1d"]):
            done = locked.attempt(*command)
            assert done.returncode == 1 and "this server cannot be locked" in done.stderr, done.stderr
        assert locked.count("spans") == spans > 0
