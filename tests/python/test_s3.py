"""The remote tier against SeaweedFS, a real S3 server."""

import filecmp
import signal

import pytest

from harness import eventually, plan_in, save_adder


@pytest.fixture
def fleet(sandbox, s3):
    sandbox.env |= s3.env | {"TRITON_PROVISION_REMOTE": f"s3://plans/{sandbox.root.name}"}
    save_adder(sandbox.root / "m.onnx", 1)
    return sandbox


def node(name, flags=""):
    return f"--onnx m.onnx --cache-dir {name}/cache --triton-repo {name}/repo {flags}"


def start_all(fleet, names, flags, **variables):
    """Returns the processes, and a function that reads what each has printed so far."""
    processes = [fleet.start(node(name, flags), fleet.root / f"{name}.log", **variables) for name in names]
    return processes, lambda: [(fleet.root / f"{name}.log").read_text() for name in names]


def test_sixteen_nodes_with_separate_caches_make_one_build(fleet):
    processes, logs = start_all(fleet, range(16), "--push", STANDIN_GATE="go")
    eventually(lambda: all("ENGINE_WAIT" in log or "MISS" in log for log in logs()))
    (fleet.root / "go").touch()
    assert [process.wait(120) for process in processes] == [0] * 16
    assert fleet.builds() == 1 and sum("ENGINE_REASON: m remote" in log for log in logs()) == 15
    assert len({plan_in(log).read_bytes() for log in logs()}) == 1


def test_a_killed_holders_lease_expires_and_one_waiter_takes_over(fleet):
    (holder,), _ = start_all(fleet, ["holder"], "--push --lease-ttl 4s", STANDIN_GATE="never")
    eventually(fleet.builds)
    waiters, logs = start_all(fleet, range(4), "--push")
    eventually(lambda: all("ENGINE_WAIT" in log for log in logs()))
    holder.kill()
    assert [process.wait(120) for process in waiters] == [0] * 4
    assert fleet.builds() == 2


def test_concurrent_pushes_are_all_found_through_the_index(fleet, s3):
    for batch in range(1, 9):
        fleet.run(node(batch, f"--batch {batch}"))
    pushes = [fleet.start(f"cache push --cache-dir {batch}/cache") for batch in range(1, 9)]
    assert [process.wait(120) for process in pushes] == [0] * 8
    over_http = f"--remote {s3.endpoint}/plans/{fleet.root.name} --exact-only --no-build"
    for batch in range(1, 9):
        assert "HIT_EXACT" in fleet.run(node("reader", f"--batch {batch} {over_http}"))


def test_credentials_come_from_a_profile_and_never_reach_the_output(fleet, s3):
    fleet.run(node("a", "--push"))
    output = fleet.run(node("b", "--no-build"), 5, AWS_ACCESS_KEY_ID="wrong-id", AWS_SECRET_ACCESS_KEY="wrong-secret")
    assert "WARNING: remote s3://" in output and "wrong-" not in output
    (fleet.root / ".aws").mkdir()
    (fleet.root / ".aws/credentials").write_text(
        "[ci]\naws_access_key_id = dummy-id\naws_secret_access_key = dummy-secret\n"
    )
    for name in s3.env:
        del fleet.env[name]
    # Should the profile not be read, the client must still ask nothing but this server.
    remote = f"--remote s3://plans/{fleet.root.name}?endpoint={s3.endpoint}"
    assert "HIT_EXACT" in fleet.run(node("b", remote), AWS_PROFILE="ci", AWS_METADATA_ENDPOINT=s3.endpoint)


def test_killing_the_server_in_mid_transfer_loses_nothing(fleet, s3):
    fleet.env["STANDIN_BYTES"] = str(200 << 20)

    def interrupted(name, flags, has_begun):
        (process,), logs = start_all(fleet, [name], flags)
        eventually(has_begun)
        process.send_signal(signal.SIGSTOP)
        s3.kill()
        process.send_signal(signal.SIGCONT)
        assert process.wait(120) == 0
        s3.start()
        return logs()[0]

    def stored_bytes():
        return sum(path.stat().st_size for path in s3.folder.glob("*.dat"))

    before = stored_bytes()
    first = interrupted("a", "--push --lease-ttl 1s", lambda: stored_bytes() > before + (8 << 20))
    assert "was not pushed" in first
    assert "MISS" in fleet.run(node("b", "--no-build"), 5)
    fleet.run("cache push --cache-dir a/cache")

    staged = "c/cache/.triton-provision/v1/staging/*/plan"
    second = interrupted("c", "", lambda: any(path.stat().st_size for path in fleet.root.glob(staged)))
    assert "taking that as a miss" in second and "MISS" in second
    fleet.run("cache verify --cache-dir c/cache")
    assert filecmp.cmp(plan_in(fleet.run(node("d", "--no-build"))), plan_in(first), shallow=False)
