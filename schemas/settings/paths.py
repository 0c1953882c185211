"""The type of a setting that names a file or folder."""

from typing import Annotated

from msgspec import Meta

# In a settings file, such a path starts from that file's folder.
PathSetting = Annotated[str, Meta(extra={"is_path": True})]
