"""What the header of a vision projector says."""

from puna.store.gguf_header import HeaderContents

# The tokens around an image depend on the images before it, and Puna lays out each one alone.
_NUMBERING = ("hunyuanvl", "minicpmv4_6", "minicpmv4_7", "minicpm_ocr_1_0")
_ALIGNING = ("deepseek4v",)  # and these depend on its place in the prompt


def is_projector(header: HeaderContents) -> bool:
    return header.architecture == "clip" or header.text("general.type") in ("mmproj", "projector")


def why_no_vision(projector: HeaderContents) -> str:
    """Why a model with this projector cannot take images, or nothing if it can."""
    if not any(key.startswith("clip.vision.") for key in projector.metadata):
        return "its projector has no vision encoder"
    kind = _kind(projector)
    return f"Puna cannot run projectors of the type {kind}" if kind in _ALIGNING else ""


def takes_one_image(projector: HeaderContents) -> bool:
    return _kind(projector) in _NUMBERING


def _kind(projector: HeaderContents) -> str:
    return projector.text("clip.projector_type") or projector.text("clip.vision.projector_type")
