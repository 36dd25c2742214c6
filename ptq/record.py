"""The base of all results, which print as text and as JSON."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    # Building validators on first use keeps the import short.
    model_config = ConfigDict(defer_build=True)
