"""The versions that a result depends on."""

from importlib.metadata import version

_PACKAGES = ("circuitmatch", "torch", "transformer-lens", "transformers", "numpy", "scikit-learn")


def versions() -> dict[str, str]:
    return {name: version(name) for name in _PACKAGES}
