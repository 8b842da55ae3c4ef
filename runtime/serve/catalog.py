"""The models that clients may ask for, by name. It is settled at the start, and no request adds to it."""

import reprlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from orbitquant.errors import InputError
from orbitquant.runtime.serve.errors import ApiError
from orbitquant.runtime.serve.served_model import ServedModel, open_served_model
from orbitquant.runtime.store.repository import find_repository
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.support.structure_checks import Json


@dataclass(frozen=True)
class Listing:
    """One of the models that the server was given."""

    names: Sequence[str]  # It is listed under the first.
    model: ServedModel | None  # None if its files could not be opened.
    complaint: str = ""  # Why they could not.

    def require_model(self) -> ServedModel:
        """The model, or the error for each request to one that could not be opened."""
        if self.model is None:
            message = f"the model {self.names[0]!r} cannot be loaded: {self.complaint} Then start the server again."
            raise ApiError(500, message, "model_load_failed")
        return self.model


class Catalog:
    """All of the server's models, in the order in which they were given."""

    def __init__(self, listings: Sequence[Listing]) -> None:
        self.listings = listings
        self.models = [listing.model for listing in listings if listing.model]
        self._created = int(time.time())

    @property
    def default_name(self) -> str:
        """The model for a body that names none."""
        return self.listings[0].names[0]

    def find(self, name: object) -> Listing:
        """The listing that a client's name stands for, or a 404."""
        for listing in self.listings:
            if name in listing.names:
                return listing
        choices = " or ".join(repr(listing.names[0]) for listing in self.listings)
        message = f"the model {reprlib.repr(name)} is not served here. Ask for {choices}."
        raise ApiError(404, message, "model_not_found", "model")

    def card(self, listing: Listing, name: str) -> Json:
        """Describes a model with OpenAI's, vLLM's and Anthropic's keys. Their clients pass over the others'."""
        max_length = listing.model.max_length if listing.model else None
        openai_keys = {"id": name, "object": "model", "created": self._created, "owned_by": "orbitquant"}
        vllm_keys = {"max_model_len": max_length}
        anthropic_keys = {
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._created, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": max_length,
        }
        return openai_keys | vllm_keys | anthropic_keys

    def page(self) -> Json:
        """Lists all models, as one page of OpenAI's and of Anthropic's."""
        cards = [self.card(listing, listing.names[0]) for listing in self.listings]
        paging = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return {"object": "list", "data": cards, **paging}


def open_catalog(names_by_model: dict[str, list[str]], options: LoadOptions) -> Catalog:
    """Opens each model, given by its folder or hub id. Any draft model is for the first text model.

    A name that stands for no model is refused before anything is downloaded. A model that exists but does not open
    is listed with its complaint, unless none opens.
    """
    is_one_of_several = len(names_by_model) > 1
    if is_one_of_several:
        for model in names_by_model:
            find_repository(model)

    listings = []
    for model, names in names_by_model.items():
        try:
            served = open_served_model(model, names[0], options, caps_length=is_one_of_several)
        except (InputError, OSError) as error:
            listing = Listing(names, None, str(error))
        else:
            listing = Listing(names, served)
        listings.append(listing)
        is_embedder = listing.model is not None and listing.model.embeds
        if not is_embedder:
            options = replace(options, draft_model=None)

    catalog = Catalog(listings)
    if not catalog.models:
        raise InputError(listings[0].complaint)
    return catalog
