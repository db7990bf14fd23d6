"""Validation of the package's versioned JSON formats."""

from pydantic import BaseModel, ValidationError

from napari_deform.core.errors import DeformError


class VersionedSchema(BaseModel):
    version: int


def parse_json[Schema: VersionedSchema](schema: type[Schema], text: bytes | str, max_version: int) -> Schema:
    """Return `text` parsed as `schema`. Raise `DeformError` if it is invalid or newer than `max_version`."""
    try:
        version = VersionedSchema.model_validate_json(text).version
        if not 1 <= version <= max_version:
            raise DeformError(f"it has format version {version}; update napari-deform to open it")
        return schema.model_validate_json(text)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        cause = f"{location}: {first_error['msg']}" if location else first_error["msg"]
        raise DeformError(f"the file is damaged ({cause})") from error
