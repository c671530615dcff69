"""These tests drive the binary that `cargo test --features native` leaves in target/debug."""

import shutil

import pytest

from harness import PROJECT, Sandbox, s3_server


@pytest.fixture
def sandbox(tmp_path):
    box = Sandbox(tmp_path, PROJECT / "target/debug/triton-provision")
    yield box
    box.close()
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    with s3_server(folder) as server:
        yield server
    shutil.rmtree(folder)
