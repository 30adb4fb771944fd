"""Every module here defines one FAMILY."""

from importlib import import_module
from pkgutil import iter_modules

from chairlift.models.family import Family

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for family in (import_module(f"{__name__}.{m.name}").FAMILY for m in iter_modules(__path__))
}
