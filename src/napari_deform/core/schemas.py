"""The base class of values that are stored as JSON."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class StoredModel(BaseModel, frozen=True):
    """Each field declares its JSON key as an alias, so that renaming the field changes no file."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)
