from functools import cache

import pytest

from tests.text.chats import ALL_MANNERS, Stage, chat_folder, load


@pytest.fixture(scope="package")
def chat_model(tiny, tmp_path_factory):
    """Gives the model of one of chats.ALL_MANNERS."""
    return cache(lambda manner: load(chat_folder(tiny(), tmp_path_factory.mktemp("chat") / "model", manner)))


@pytest.fixture(scope="package")
def stage(tmp_path_factory):
    """Gives the Stage of one of chats.ALL_MANNERS."""
    return cache(lambda manner: Stage(tmp_path_factory.mktemp("stage"), *ALL_MANNERS[manner]))
