"""timm's weights in the Hugging Face cache. The hub's client would contact the hub at each load, even for these."""

lazy from huggingface_hub import try_to_load_from_cache

WEIGHTS_FILENAME = "model.safetensors"


def find_cached_weights(repository: str) -> str | None:
    """Return the path of the downloaded weights of `repository`, such as "timm/resnet18.a1_in1k", or None."""
    path = try_to_load_from_cache(repository, WEIGHTS_FILENAME)
    return path if isinstance(path, str) else None
