"""Models for DataFrames and files. They need the extra "analytics"."""

from importlib.util import find_spec

_REQUIRED_MODULES = ("narwhals", "pandas", "pyarrow", "safetensors", "sklearn")
if _missing_modules := [name for name in _REQUIRED_MODULES if find_spec(name) is None]:
    raise ImportError(
        f"deepembed_ext.analytics needs {', '.join(_missing_modules)}: "
        'in the checkout, run pip install ".[analytics]"'
    )
