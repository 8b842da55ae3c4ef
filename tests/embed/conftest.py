import shutil

import pytest

import orbitquant
from tests.embed import embedders


@pytest.fixture(scope="package")
def bert(tmp_path_factory):
    return embedders.encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="package")
def qwen(tmp_path_factory):
    return embedders.decoder(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="package")
def model(bert):
    return orbitquant.load(bert, device="cpu", threads=1)


@pytest.fixture
def editable(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "model")
