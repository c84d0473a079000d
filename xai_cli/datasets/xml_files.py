"""XML from users, read without expanding entities."""

from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree

from xai_cli.errors import InputError


def read_xml(path: Path) -> Element:
    try:
        return ElementTree.fromstring(path.read_bytes())
    except (ParseError, ValueError, LookupError) as error:
        raise InputError(
            f"{path} is not plain XML ({error}). Correct it, and remove any entity declarations."
        ) from None
