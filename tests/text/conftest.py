from functools import cache

import pytest

from tests.text.chats import chat_folder, load


@pytest.fixture(scope="package")
def chat_model(tiny, tmp_path_factory):
    """Gives the model of one of chats.MANNERS."""
    return cache(lambda manner: load(chat_folder(tiny(), tmp_path_factory.mktemp("chat") / "model", manner)))
