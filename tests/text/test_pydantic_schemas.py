"""A pydantic class serves as the schema of an answer."""

from collections.abc import Callable
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from orbitquant import InputError
from orbitquant.runtime.support.options import Settings
from tests.text.chats import HI


class Pet(BaseModel, extra="forbid"):
    kind: Literal["cat", "dog"]
    age: int = Field(ge=0, le=30)


class Owner(BaseModel, extra="forbid"):
    pets: list[Pet] = Field(min_length=1, max_length=2)


class Task(BaseModel):
    run: Callable[[], None]


def test_a_random_models_answer_is_an_instance_of_the_class(chat_model):
    result = chat_model("no tools").generate(HI, json_schema=Owner, seed=0)
    assert Owner.model_validate_json(result.text).pets


@pytest.mark.parametrize(
    "given, message",
    [(Pet(kind="cat", age=1), "Pass the class itself"), (Task, "Task has no JSON schema"), (int, "must be an object")],
)
def test_what_has_no_schema_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        Settings(json_schema=given)
